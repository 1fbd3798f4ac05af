"""The edgespec command."""

import io
import logging
import sys
from typing import Annotated

import typer

from edgespec.cli.bench import bench
from edgespec.cli.chat import chat
from edgespec.cli.doctor import doctor
from edgespec.cli.estimate import estimate
from edgespec.cli.eval import evaluate
from edgespec.cli.export import export
from edgespec.cli.flags import with_flags
from edgespec.cli.inspect import inspect
from edgespec.cli.list import list_models
from edgespec.cli.pull import pull
from edgespec.cli.rm import rm
from edgespec.cli.run import run
from edgespec.cli.serve import serve
from edgespec.cli.terminal import Notices, say
from edgespec.errors import EdgespecError, UsageError

app = typer.Typer(
    help="Fast, lossless speculative decoding of language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (run, chat, pull, export, bench, evaluate, inspect, doctor, serve):
    app.command("eval" if command is evaluate else None)(with_flags(command))
app.command()(estimate)
app.command("list")(list_models)
app.command()(rm)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"edgespec {version('edgespec')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Notices())
    logging.getLogger("edgespec").addHandler(handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write what a console cannot show. A pipe gets all of it.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    try:
        app(prog_name="edgespec")
    except (EdgespecError, OSError, MemoryError) as error:
        say(f"edgespec: {str(error) or 'out of memory'}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except ModuleNotFoundError as error:  # an install that only runs bundles
        say(f"edgespec: this command needs the package {error.name}")
        sys.exit(1)
