"""Renders the report as one self-contained HTML file, with no scripts or external resources."""

import jinja2

from gestures.evaluation.report import plots, tables
from gestures.evaluation.report.summary import Report

_TEMPLATE = """\
{% macro render_table(group) %}
<div class="wide"><table>
<tr><th></th>{% for metric in groups[group] %}<th scope="col">{{ metric.title }}
<small>{{ [metric.unit, metric.better] | select | join(", ") or "&nbsp;" | safe }}</small></th>
{% endfor %}</tr>
{% for row in rows %}{% set row_index = loop.index0 %}
<tr class="{{ row.kind }}{{ ' smoothed' if row.smoothed }}"><th scope="row">
{{- format_label(row) }}</th>
{% for metric in groups[group] %}{% set cell = cells[metric.key][row_index] %}
<td>{{ cell.value }}{{ "†" if cell.has_too_few_samples and not all_flagged }}
<small>{{ cell.interval }}</small></td>
{% endfor %}</tr>
{% endfor %}</table></div>
{% endmacro %}
{% macro render_definitions(group) %}
<dl>{% for metric in groups[group] %}<dt>{{ metric.title }}</dt><dd>{{ metric.meaning }}</dd>
{% endfor %}</dl>
{% endmacro %}
{% macro render_joints(names) %}
<details><summary>{{ names | length }} joints</summary>{{ names | join(", ") }}</details>
{% endmacro %}
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Gesture evaluation</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: white;
  max-width: 1100px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { margin-bottom: 0 } h2 { margin: 2.2rem 0 .4rem } p, ul { margin: .4rem 0 }
img { max-width: 100%; margin-top: 1rem } .wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .55rem; text-align: right; vertical-align: top }
td { white-space: nowrap } th[scope=col] { vertical-align: bottom }
th[scope=row] { text-align: left } tr + tr { border-top: 1px solid #d8dde3 }
tr.smoothed { border-top-color: #f0f2f4 } .smoothed th, .control th { font-weight: normal }
.control { background: #f4f6f8 } small { display: block; color: #59636e; font-weight: normal }
dl { display: grid; grid-template-columns: minmax(7rem, 13rem) minmax(0, 1fr); gap: .25rem 1rem;
  font-size: 14px } dt { font-weight: 600 } dd { margin: 0 } summary { cursor: pointer }
aside { border-left: 4px solid #0072b2; background: #eef6fb; padding: .5rem 1rem; margin: 1rem 0 }
aside.warning { border-color: #d98e04; background: #fdf6e7 }
</style>
<h1>Gesture evaluation</h1>
<p>{{ protocol.take_count }} take{{ "s" if protocol.take_count > 1 }} ({{ protocol.split }}),
{{ "%.0f" % protocol.seconds }} s. The range under each value is its
{{ "%.0f" % (100 * protocol.bootstrap.confidence) }}% bootstrap confidence interval. Gray rows are
controls, and “smoothed” rows have Kalman smoothing applied. Each column heading gives the unit and
which values are better.</p>
{% if too_few_samples %}
<aside class="warning"><b>Too few samples{{ " (†)" if not all_flagged }}</b><ul>
{% for text in too_few_samples %}<li>{{ text[0] | upper }}{{ text[1:] }}.</li>{% endfor %}
</ul></aside>
{% endif %}
{% for heading, texts, suffix in [("Notes", notes, "."), ("Findings", findings, "")]
   if texts %}
<aside><b>{{ heading }}</b><ul>
{% for text in texts %}<li>{{ text }}{{ suffix }}</li>{% endfor %}</ul>
</aside>
{% endfor %}

<h2>Speech dependence and kinematics</h2>
{{ render_table("own") }}
<img src="{{ plots.plot_intervals(content, groups.own) }}" alt="Confidence intervals">
{{ render_definitions("own") }}
<img src="{{ plots.plot_speed_histograms(content) }}" alt="Histograms of wrist speed">

<h2>Official {{ protocol.official.name }} metrics</h2>
<p>{{ protocol.official.caveat }}
{% if protocol.extractor %}The FGD extractor is {{ protocol.extractor.name }},
<code>{{ protocol.extractor.sha256[:12] }}</code>. FGD is comparable only for the same extractor.
{% endif %}</p>
{% if groups.official %}
{{ render_table("official") }}
<img src="{{ plots.plot_intervals(content, groups.official) }}" alt="Confidence intervals">
{{ render_definitions("official") }}
{% else %}
<p>The takes are too short for the official metrics.</p>
{% endif %}
{% if emotion %}

<h2>Emotion</h2>
<p>A classifier predicts each take's emotion from {{ protocol.emotion_classifier.features }}. It was
fitted to {{ protocol.emotion_classifier.training_takes }} real training takes. Always predicting
“neutral” scores <b>{{ "%.1f" % emotion.always_neutral }}%</b>, and always predicting the most
frequent emotion scores {{ "%.1f" % emotion.always_commonest }}%.</p>
<div style="max-width: 32rem">{{ render_table("emotion") }}</div>
<img src="{{ plots.plot_confusion_matrices(content) }}" alt="Confusion matrices">
{% endif %}
{% if joint_spaces %}

<h2>Semantic-gesture joint space</h2>
<p>The latents of real motion frames and the projections of the words spoken in those frames, minus
the latent of the mean pose. The axes are the first two principal components, computed separately
for each run.</p>
<img src="{{ plots.plot_joint_spaces(joint_spaces) }}"
  alt="Gesture latents and projected words">
{% endif %}
{% for run, diagnostics in adjacencies %}

<h2>Dynamic adjacency matrices of {{ run.name }}</h2>
<p>The learned adjacency plus the attention weights of the last graph block, for each pair of
joints. The inputs are the windows of real motion with the lowest and the highest wrist speed.</p>
<img src="{{ plots.plot_adjacency(run, diagnostics) }}" alt="Adjacency matrices">
{% endfor %}

<h2>Protocol</h2>
<dl>
<dt>Data</dt><dd>{{ protocol.data }}</dd>
<dt>Split</dt><dd>{{ protocol.split }}
{%- if protocol.percentages %} of {{ protocol.percentages | join("/") }}{% endif %};
{{ protocol.speakers | join(", ") }}
<details><summary>Takes: {{ protocol.take_count }}</summary>
{{ protocol.takes | map("first") | join(", ") }}</details></dd>
<dt>Seed</dt><dd>{{ protocol.seed }}</dd>
<dt>Project metrics</dt><dd>{{ "%g" % protocol.fps }} fps, with hips and legs fixed
{{ render_joints(protocol.joints) }}</dd>
<dt>Official metrics</dt><dd>{{ protocol.official.name }}, {{ protocol.official.fps }} fps; lower
body: {{ protocol.official.lower_body }}; SMPL-X model:
{{ protocol.official.smplx_model_sha256 or "none" }}
{{- render_joints(protocol.official.joints) }}</dd>
{% if protocol.extractor %}
<dt>Extractor</dt><dd>{{ protocol.extractor.name }}
{%- if protocol.extractor.speakers %} ({{ protocol.extractor.speakers | join(", ") }}){% endif %};
{{ rows[0].scores.get("fgd", {}).get("windows", 0) }} windows<br>
<code>{{ protocol.extractor.sha256 }}</code></dd>
{% endif %}
<dt>Controls</dt><dd>The recorded motion; its mean pose; the mean pose with
{{ protocol.jitter_degrees }}° of noise on every frame; the recorded motion with mismatched audio
</dd>
<dt>Intervals</dt><dd>{{ protocol.bootstrap.resamples }} resamples of
{{ protocol.bootstrap.unit }}, and one fifth as many for FGD</dd>
{% for row in rows if row.source and not row.smoothed %}
<dt>{{ row.name }}</dt><dd>{{ row.source.location }}{% if row.kind == "run" %}
 ({{ row.source.generator }}, {{ "{:,}".format(row.source.parameters) }} parameters,
<code>{{ row.source.weights_sha256[:12] }}</code>){% endif %}</dd>
{% endfor %}
<dt>Versions</dt><dd>{{ protocol.versions.items() | map("join", " ") | join(", ") }}</dd>
</dl>
</html>
"""


def render_html(report: Report) -> str:
    content, diagnostics = report.content, report.diagnostics
    metrics, rows = content["measures"], content["rows"]
    groups = ("own", "official", "emotion")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(_TEMPLATE)
    return template.render(
        content,
        content=content,
        plots=plots,
        format_label=tables.format_row_label,
        groups={name: [metric for metric in metrics if metric["group"] == name] for name in groups},
        cells={metric["key"]: tables.format_cells(content, metric["key"]) for metric in metrics},
        all_flagged=all(score["too_few"] for row in rows for score in row["scores"].values()),
        joint_spaces=[(run, tensors) for run, tensors in diagnostics if "gestures" in tensors],
        adjacencies=[(run, tensors) for run, tensors in diagnostics if "adjacency" in tensors],
    ).lstrip()
