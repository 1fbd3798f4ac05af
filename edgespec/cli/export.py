"""edgespec export"""

import sys
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Option

from edgespec.bundle.manifest import Precision
from edgespec.cli import options
from edgespec.cli.terminal import progress_display
from edgespec.runtime.settings import check_choice


def export(
    source: Annotated[
        str, Argument(metavar="MODEL", help="A Hugging Face id or a checkpoint folder.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The bundle to write.")],
    draft: options.Draft = None,
    file_format: Annotated[str, Option("--format", help="onnx.")] = "onnx",
    weights: Annotated[str, Option(help="int4, int8 or f16.")] = "int4",
    kv: Annotated[
        str | None,
        Option(help="auto, f16, int8, int4 or zipcache. By default int8, or f16 for f16."),
    ] = None,
    effort: Annotated[str, Option(help="quick, or best: slower to export, less loss.")] = "quick",
    trim_vocab: Annotated[
        int | None,
        Option(metavar="N", help="Rows in the draft's head; 0 is all. By default, the fastest."),
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="Prompts or text like those that you will use.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing bundle.")] = False,
) -> None:
    """Turn a checkpoint, and a draft if there is one, into a bundle."""
    from edgespec.export.pipeline import export_bundle
    from edgespec.export.recipe import Recipe

    check_choice("--format", file_format, ("onnx",))
    recipe = Recipe(source, draft, cast(Precision, weights), kv, effort, trim_vocab, calibration)
    with progress_display() as progress:
        bundle = export_bundle(recipe, output, force=force, progress=progress)
    size = sum(record.size for record in bundle.manifest.files.values())
    print(f"Wrote {output} ({size / 1e6:,.0f} MB)", file=sys.stderr)
