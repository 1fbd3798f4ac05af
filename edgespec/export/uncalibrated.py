"""`--effort none`: each weight is rounded to its nearest level, and nothing is measured."""

import dataclasses
from pathlib import Path

from edgespec.bundle.layout import with_cache
from edgespec.bundle.manifest import Bundle, Manifest, Precision, StoredModel
from edgespec.bundle.writing import write_manifest
from edgespec.export.calibrate.conversion import kept_precisions
from edgespec.export.draft.respelling import Respelling
from edgespec.export.draft.writing import draft_text
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.model_writer import Role, copy_licences, copy_text, round_model
from edgespec.export.onnx.graphs import write_graphs
from edgespec.export.recipe import Recipe
from edgespec.export.weight_file import widened_when_plain, write_weights
from edgespec.progress import Progress, by_bytes


def write_uncalibrated(
    recipe: Recipe,
    target: Checkpoint,
    draft: Checkpoint | None,
    folder: Path,
    progress: Progress,
    *,
    portable: bool = True,
) -> Bundle:
    """Unless it is `portable`, the bundle has only what the native backend reads."""

    def write(source: Checkpoint, role: Role, weights: Precision | None, kv: str) -> StoredModel:
        precision = weights or "int4"
        wider = widened_when_plain(source.tensor_names) if precision == "int4" else {}
        wider |= kept_precisions(source, weights)
        tensors = round_model(source, role, precision, source.round, wider)
        model = with_cache(tensors.description, kv)
        report = by_bytes(progress, f"Rounding the {role}")
        copy_licences(source, folder, role)
        write_weights(folder / model.weights, model.tensors, tensors.read, report, in_order=False)
        if not portable:
            return model
        fixed = recipe.fixed_kinds(target.architecture.context)
        model = write_graphs(folder, role, model, fixed_kinds=fixed)
        return dataclasses.replace(model, fingerprint=source.fingerprint)

    # Nothing has measured which layers a rounded cache would harm.
    stored = write(target, "target", recipe.weights, recipe.kv or "f16")
    manifest = Manifest(
        stored,
        copy_text(target, folder),
        draft=write(draft, "draft", None, "int8") if draft else None,
        draft_text=draft_text(Respelling(target, draft), draft, folder) if draft else None,
        settings={"weights": recipe.precision, "effort": recipe.effort},
    )
    return write_manifest(folder, manifest)
