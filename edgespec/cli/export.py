"""edgespec export"""

from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Option

from edgespec.bundle.manifest import Precision
from edgespec.cli import options
from edgespec.cli.terminal import progress_display, say
from edgespec.errors import UsageError
from edgespec.options import check_choice


def export(
    source: Annotated[
        str,
        Argument(metavar="MODEL", help="A Hugging Face id, a checkpoint folder or a GGUF file."),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The bundle to write.")],
    draft: options.Draft = None,
    file_format: Annotated[str, Option("--format", help="onnx or gguf.")] = "onnx",
    weights: Annotated[
        str | None,
        Option(help="int4, int8 or f16. By default int4, but no second rounding below 8 bits."),
    ] = None,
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
    tables_from_calibration: Annotated[
        bool,
        Option(
            "--tables-from-calibration",
            help="Fit the drafting tables to that text too. It can then be read from the bundle.",
        ),
    ] = False,
    lora_drop: Annotated[
        bool, Option("--lora-drop", help="Fit the adapters that early exit uses.")
    ] = False,
    fixed_rows: Annotated[
        str, Option(metavar="N,...", help="For NPUs: add a graph of fixed shapes for each.")
    ] = "",
    fixed_context: Annotated[
        int | None, Option(metavar="N", help="The context of those graphs. By default, 1024.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace an earlier export.")] = False,
) -> None:
    """Turn a checkpoint, and a draft if there is one, into a bundle."""
    from edgespec.export.pipeline import export_bundle, export_gguf
    from edgespec.export.recipe import Recipe

    check_choice("--format", file_format, ("onnx", "gguf"))
    counts = [count.strip() for count in fixed_rows.split(",") if fixed_rows]
    if not all(count.isdecimal() and len(count) < 10 for count in counts):
        raise UsageError(f"--fixed-rows takes whole numbers, as in 1,4,16, not {fixed_rows!r}")
    recipe = Recipe(
        source,
        draft,
        cast(Precision | None, weights),
        kv,
        effort,
        trim_vocab,
        calibration,
        lora_drop,
        tuple(map(int, counts)),
        fixed_context,
        tables_from_calibration,
    )
    with progress_display() as progress:
        if file_format == "gguf":
            manifest = export_gguf(recipe, output, force=force, progress=progress)
        else:
            manifest = export_bundle(recipe, output, force=force, progress=progress).manifest
    if conversion := manifest.settings.get("conversion"):
        say(f"From GGUF, {conversion}")
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    say(f"Wrote {output} ({size / 1e6:,.0f} MB)")
