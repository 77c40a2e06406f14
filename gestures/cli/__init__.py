"""The `gestures` command. Each subcommand imports its libraries only when it runs."""

import logging
import sys

import typer

from gestures.cli import bench, convert, data, demo, evaluate, gates, generate, serve, train, tune
from gestures.cli.console import ConsoleHandler, print_message
from gestures.common.errors import InputError

app = typer.Typer(
    help="Turn speech into 3D body animation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    data.download,
    data.prepare,
    train.train,
    tune.tune,
    evaluate.evaluate,
    gates.gates,
    generate.generate,
    convert.convert,
    serve.bundle,
    serve.serve,
    bench.bench,
):
    app.command()(command)


def main() -> None:
    logger = logging.getLogger("gestures")
    logger.handlers, logger.propagate = [ConsoleHandler()], False
    logger.setLevel(logging.INFO)
    try:
        app()
    except InputError as error:
        print_message(f"error: {' '.join(str(error).split())}", error=True)
        sys.exit(1)
