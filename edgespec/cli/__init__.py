"""The edgespec command."""

import io
import logging
import sys

import typer

from edgespec.cli.export import export
from edgespec.cli.run import run
from edgespec.errors import EdgespecError, UsageError

app = typer.Typer(
    help="Fast, lossless speculative decoding of language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (run, export):
    app.command()(command)


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("edgespec: %(message)s"))
    logging.getLogger("edgespec").addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the console cannot show
    try:
        app(prog_name="edgespec")
    except (EdgespecError, OSError, MemoryError) as error:
        print(f"edgespec: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
