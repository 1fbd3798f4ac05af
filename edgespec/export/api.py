"""`edgespec.export_model`, which is also what the command runs."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from edgespec.bundle.kinds import Name
from edgespec.bundle.manifest import Manifest
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.recipe import Recipe
from edgespec.options import a_function, a_path, check_choice, true_or_false
from edgespec.progress import Listener, Progress, in_steps, on_terminal


def export_model(
    source: Name,
    output: str | os.PathLike[str],
    *,
    format: str = "onnx",
    force: bool = False,
    progress: Listener | None = None,
    **flags: Any,
) -> Path:
    """Do what `edgespec export` does, with its flags as keywords, and return the output's path.

    `progress` is called with a stage's name, the steps done, and the steps in all.
    """
    fields = {field.name: field for field in dataclasses.fields(Recipe)[1:]}
    for name in sorted(flags.keys() - fields.keys()):
        raise UsageError(f"unknown setting {name!r}")
    for name, path in (("source", source), ("output", output)):
        a_path(name, path)
    true_or_false("force", force)
    if progress is not None:
        a_function("progress", progress)
    if isinstance(flags.get("fixed_rows"), str | int):
        flags["fixed_rows"] = fields["fixed_rows"].metadata["flag"]["parse"](
            str(flags["fixed_rows"])
        )
    if flags.get("calibration") is not None:
        a_path("calibration", flags["calibration"])
        flags["calibration"] = Path(flags["calibration"]).expanduser()
    recipe, folder = Recipe(source, **flags), Path(output).expanduser()
    with on_terminal() as bars:
        export_as(format, recipe, folder, force, bars if progress is None else in_steps(progress))
    return folder


def export_as(kind: str, recipe: Recipe, output: Path, force: bool, progress: Progress) -> Manifest:
    check_choice("--format", kind, ("onnx", "gguf", "genai"))
    try:
        from edgespec.export.pipeline import export_bundle, export_genai, export_gguf
    except ImportError as error:
        raise EdgespecError(f"exporting needs the package {error.name}") from error
    if kind != "onnx":
        export = export_gguf if kind == "gguf" else export_genai
        return export(recipe, output, force=force, progress=progress)
    return export_bundle(recipe, output, force=force, progress=progress).manifest
