"""Access to the fixtures that `make.py` wrote with the released code."""

import json
from pathlib import Path

from typer.testing import CliRunner

from gestures.cli import app

VERSION_1 = Path(__file__).parent / "version-1"


def invoke_cli(*arguments):
    """Run a `gestures` command in this process. Its exceptions propagate."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def read_json(path):
    return json.loads(path.read_text())


def read_metric_rows(run_directory):
    return list(map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines()))


def snapshot_files(directory):
    """Relative path -> (modification time, size). Omits the lock files that commands create."""
    files = [path for path in directory.rglob("*") if path.is_file() and path.name != ".lock"]
    assert files, f"{directory} contains no files"
    return {
        str(path.relative_to(directory)): (path.stat().st_mtime_ns, path.stat().st_size)
        for path in files
    }
