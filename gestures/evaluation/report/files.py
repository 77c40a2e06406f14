"""Writes a report as report.html, report.csv and report.json."""

from upath import UPath

from gestures.common import storage
from gestures.corpus.tables import encode_csv
from gestures.evaluation.report import page, tables
from gestures.evaluation.report.summary import Report
from gestures.evaluation.scoring import deterministic_mode

JSON_FILE, CSV_FILE, HTML_FILE = "report.json", "report.csv", "report.html"


def write_report(report: Report, output_directory: UPath) -> None:
    """The JSON file is written last, so its presence means that the other two are up to date."""
    with deterministic_mode():
        html = page.render_html(report)
    storage.remove_file(output_directory / JSON_FILE)
    storage.write_bytes(output_directory / HTML_FILE, html.encode())
    storage.write_bytes(
        output_directory / CSV_FILE, encode_csv(tables.make_csv_rows(report.content))
    )
    storage.write_json(output_directory / JSON_FILE, report.content)
