"""edgespec export"""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgespec.cli.terminal import progress_display, say
from edgespec.export.recipe import Recipe
from edgespec.options import check_choice


def export(
    recipe: Recipe,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The bundle to write.")],
    file_format: Annotated[str, Option("--format", help="onnx or gguf.")] = "onnx",
    force: Annotated[bool, Option("--force", help="Replace an earlier export.")] = False,
) -> None:
    """Turn a checkpoint, and a draft if there is one, into a bundle."""
    from edgespec.export.pipeline import export_bundle, export_gguf

    check_choice("--format", file_format, ("onnx", "gguf"))
    with progress_display() as progress:
        if file_format == "gguf":
            manifest = export_gguf(recipe, output, force=force, progress=progress)
        else:
            manifest = export_bundle(recipe, output, force=force, progress=progress).manifest
    if conversion := manifest.settings.get("conversion"):
        say(f"From GGUF, {conversion}")
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    say(f"Wrote {output} ({size / 1e6:,.0f} MB)")
