"""edgespec export"""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgespec.cli.terminal import progress_display, say
from edgespec.export.api import export_as
from edgespec.export.recipe import Recipe


def export(
    recipe: Recipe,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The bundle to write.")],
    file_format: Annotated[str, Option("--format", help="onnx, gguf or genai.")] = "onnx",
    force: Annotated[bool, Option("--force", help="Replace an earlier export.")] = False,
) -> None:
    """Turn a checkpoint, and a draft if there is one, into a bundle."""
    with progress_display() as progress:
        manifest = export_as(file_format, recipe, output, force, progress)
    if conversion := manifest.settings.get("conversion"):
        say(f"From GGUF, {conversion}")
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    say(f"Wrote {output} ({size / 1e6:,.0f} MB)")
