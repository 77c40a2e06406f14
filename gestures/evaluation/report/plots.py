"""The figures of the HTML report."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from gestures.evaluation.controls import REAL
from gestures.evaluation.report.tables import ReportContent, format_row_label
from gestures.evaluation.systems import Run
from gestures.models.generator import Tensors

_FIGURE_WIDTH_INCHES = 11
_CONTROL_COLOR = "#7a828c"
_PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f42c1")
# The edge types along dimension 1 of the `adjacency` diagnostic.
_EDGE_TYPES = ("self", "bones", "indirect")
_RC_PARAMS: Any = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # System names come from the user, and may contain dollar signs.
    "svg.fonttype": "none",  # Browser fonts cover more scripts than matplotlib's fonts.
    "svg.hashsalt": "gestures",  # Makes SVG element IDs deterministic.
}


def _as_data_url(plot_function: Callable[..., Figure]) -> Callable[..., str]:
    """Decorate `plot_function` so that it returns its figure as an SVG `data:` URL."""

    @wraps(plot_function)
    def wrapper(*args: Any) -> str:
        buffer = io.BytesIO()
        with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            plot_function(*args).savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"

    return wrapper


def _create_subplots(count: int, column_count: int, row_height: float) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(count / column_count)
    figure = Figure(figsize=(_FIGURE_WIDTH_INCHES, row_height * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, i + 1) for i in range(count)]


def _assign_row_colors(content: ReportContent) -> list[str]:
    names = list(dict.fromkeys(row["name"] for row in content["rows"] if row["kind"] != "control"))
    return [
        ("black" if row["name"] == REAL else _CONTROL_COLOR)
        if row["kind"] == "control"
        else _PALETTE[names.index(row["name"]) % len(_PALETTE)]
        for row in content["rows"]
    ]


@_as_data_url
def plot_intervals(content: ReportContent, metrics: list[dict[str, Any]]) -> Figure:
    rows, column_count = content["rows"], len(metrics) if len(metrics) <= 5 else 4
    figure, subplots = _create_subplots(len(metrics), column_count, 0.7 + 0.2 * len(rows))
    for index, (axes, metric) in enumerate(zip(subplots, metrics, strict=True)):
        scores = [row["scores"].get(metric["key"]) for row in rows]
        for y, (score, color) in enumerate(zip(scores, _assign_row_colors(content), strict=True)):
            if score:
                if score["low"] is not None:
                    axes.plot([score["low"], score["high"]], [y, y], color=color, alpha=0.6)
                face_color = "white" if rows[y]["smoothed"] else color
                axes.plot(score["value"], y, "o", color=color, mfc=face_color, markersize=5)
        targets = {"near 1": 1, "near real": scores[0] and scores[0]["value"]}
        axes.axvline(targets.get(metric["better"]) or 0, color="0.8", linewidth=1, zorder=0)
        if metric["key"] in ("jerk", "fgd"):  # Control values can be orders of magnitude larger.
            values = sorted(score["value"] for score in scores if score and score["value"] > 1e-3)
            if values and values[-1] > 20 * values[0]:
                linear_threshold = 10 ** math.floor(math.log10(values[0]))
                axes.set_xscale("symlog", linthresh=linear_threshold)
                axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
                axes.set_xlim(-0.2 * linear_threshold, 2 * values[-1])
        axes.set_yticks(
            range(len(rows)),
            [format_row_label(row) if index % column_count == 0 else "" for row in rows],
        )
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="y", color="0.94")
        unit = f" ({metric['unit']})" if metric["unit"] else ""
        axes.set(title=metric["title"] + unit, ylim=(len(rows) - 0.5, -0.5))
    return figure


@_as_data_url
def plot_speed_histograms(content: ReportContent) -> Figure:
    figure, (axes,) = _create_subplots(1, 1, 2.8)
    names_by_handle = {}
    for row, color in zip(content["rows"], _assign_row_colors(content), strict=True):
        if row["smoothed"] or (row["kind"] == "control" and row["name"] != REAL):
            continue
        percentages = 100 * np.array(row["speed_counts"]) / sum(row["speed_counts"])
        style = {"fill": True, "color": "0.85"} if row["kind"] == "control" else {"color": color}
        names_by_handle[
            axes.stairs(percentages, content["speed_edges"], linewidth=1.5, **style)
        ] = row["name"]
    axes.set(xscale="log", xlabel="wrist speed (m/s)", ylabel="% of frames")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend(
        list(names_by_handle),
        list(names_by_handle.values()),
        loc="upper left",
        bbox_to_anchor=(1, 1),
    )
    return figure


@_as_data_url
def plot_confusion_matrices(content: ReportContent) -> Figure:
    real, *others = content["rows"]
    rows = [real, *(row for row in others if row["kind"] != "control" and not row["smoothed"])]
    counts = np.array([row["confusion"] for row in rows])
    classes = np.flatnonzero(counts.sum((0, 1)) + counts.sum((0, 2)))
    names = [content["emotion"]["classes"][index] for index in classes]
    figure, subplots = _create_subplots(len(rows), 4, 2.8)
    for axes, row, matrix in zip(subplots, rows, counts[:, classes][:, :, classes], strict=True):
        fractions = matrix / matrix.sum(1, keepdims=True).clip(min=1)
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        for y, x in zip(*matrix.nonzero(), strict=True):
            text_color = "white" if fractions[y, x] > 0.5 else "black"
            axes.text(x, y, matrix[y, x], ha="center", va="center", color=text_color)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(names)), names)
        axes.set(title=row["name"], xlabel="predicted", ylabel="true")
    return figure


@_as_data_url
def plot_joint_spaces(run_diagnostics: list[tuple[Run, Tensors]]) -> Figure:
    """Plot each run's `gestures` and `semantics` diagnostics, both (frames, width), after PCA."""
    figure, subplots = _create_subplots(len(run_diagnostics), 3, 3.3)
    for axes, (run, diagnostics) in zip(subplots, run_diagnostics, strict=True):
        gestures, semantics = diagnostics["gestures"].double(), diagnostics["semantics"].double()
        points = torch.cat([gestures, semantics])
        components = torch.linalg.eigh(points.T.cov()).eigenvectors[:, [-1, -2]]
        for name, color in zip(("gestures", "semantics"), _PALETTE, strict=False):
            x, y = ((diagnostics[name] - points.mean(0)) @ components).T
            axes.scatter(x, y, s=7, color=color, alpha=0.55, lw=0, label=name, rasterized=True)
        similarity = torch.cosine_similarity(gestures, semantics).mean()
        mse = (gestures - semantics).square().mean()
        axes.set(
            title=run.name, xlabel=f"MSE {mse:.3g}, cosine {similarity:.2f}", xticks=[], yticks=[]
        )
    subplots[0].legend(markerscale=2)
    return figure


@_as_data_url
def plot_adjacency(run: Run, diagnostics: Tensors) -> Figure:
    """Plot the (samples, 3, joints, joints) `adjacency` at the extremes of `wrist_speed`."""
    space, speeds = run.generator.poses, diagnostics["wrist_speed"]
    adjacency, column_count = diagnostics["adjacency"], len(_EDGE_TYPES)
    slowest, fastest = adjacency[speeds.argmin()], adjacency[speeds.argmax()]
    ticks = range(0, len(space.joints), math.ceil(len(space.joints) / 18))  # More labels overlap.
    names = [space.skeleton.names[space.joints[index]] for index in ticks]
    figure, subplots = _create_subplots(3 * column_count, column_count, 2.7)
    limit = max(float((fastest - slowest).abs().max()), 1e-6)
    weight_style = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, float(adjacency.max()), True)}
    rows: list[tuple[str, Any, dict[str, Any]]] = [
        (f"slowest, {speeds.min():.2f} m/s", slowest, weight_style),
        (f"fastest, {speeds.max():.2f} m/s", fastest, weight_style),
        ("difference", fastest - slowest, {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}),
    ]
    for row_index, (title, matrices, style) in enumerate(rows):
        row_axes = subplots[row_index * column_count :][:column_count]
        for axes, edge_type, matrix in zip(row_axes, _EDGE_TYPES, matrices, strict=True):
            image = axes.imshow(matrix.numpy(), interpolation="none", **style)
            axes.set(title=f"{edge_type}: {title}", xticks=[])
            axes.set_yticks(ticks, names if axes is row_axes[0] else [""] * len(names), fontsize=7)
        figure.colorbar(image, ax=row_axes, shrink=0.85, ticks=MaxNLocator(4))
    return figure
