"""Checks that a manifest agrees with itself and with its folder, so that backends can trust it."""

import itertools
import re
import stat
from pathlib import Path

from edgespec.bundle import layout
from edgespec.bundle.limits import check_architecture
from edgespec.bundle.manifest import (
    BLOCK,
    GGUF_UNITS,
    MANIFEST_NAME,
    Adapters,
    Bundle,
    FileRecord,
    Manifest,
    StoredModel,
    Tensor,
)
from edgespec.errors import EdgespecError

MAX_FILES = 1024
_KV_BITS = (4, 8, 16)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_UNPORTABLE = re.compile(r"[\x00-\x1f\\:]")


def check_bundle(bundle: Bundle) -> None:
    manifest, where = bundle.manifest, str(bundle.folder / MANIFEST_NAME)
    models = {"target": manifest.target} | ({"draft": manifest.draft} if manifest.draft else {})
    if len(manifest.files) > MAX_FILES:
        raise EdgespecError(f"{where} lists more than {MAX_FILES} files")

    for name in manifest.used_files:
        if name not in manifest.files:
            raise EdgespecError(f"{where} uses {name!r:.200}, which is not among its files")
    for name, record in manifest.files.items():
        _check_file(bundle.folder, name, record)

    if layout.TRIMMED_HEAD in manifest.target.tensors:
        raise EdgespecError(f"{where}: only a draft may have a {layout.TRIMMED_HEAD}")
    for role, model in models.items():
        _check_model(model, manifest.files[model.weights].size, f"{where}: {role}")
    _check_early_exit(manifest, f"{where}: early_exit")
    for model in models.values():
        text, vocabulary = manifest.text_of(model), model.architecture.vocabulary
        is_own = model is manifest.target or manifest.draft_text
        if is_own and any(token >= vocabulary for token in text.stop_tokens):
            raise EdgespecError(f"{where}: stop_tokens must be below the vocabulary, {vocabulary}")
    agreement = manifest.speculation.draft_agreement if manifest.speculation else None
    if agreement is not None and not 0 <= agreement <= 1:
        raise EdgespecError(f"{where}: draft_agreement is {agreement}, outside 0 to 1")


def size_inside(folder: Path, name: str) -> int:
    """The size of a regular file that, with links followed, lies in the folder."""
    if _UNPORTABLE.search(name) or {"", ".", ".."} & set(name.split("/")):
        raise EdgespecError(f"{folder}: {name!r:.200} is not a file name inside the bundle")
    path = folder / name
    try:
        if not any(map(path.resolve().is_relative_to, _homes(folder.resolve()))):
            raise EdgespecError(f"{path} is a link that leaves the bundle; copy the file in")
        status = path.stat()
    except FileNotFoundError:
        raise EdgespecError(f"{path} is missing") from None
    except (OSError, RuntimeError) as error:  # a loop of links is a RuntimeError before Python 3.13
        raise EdgespecError(f"cannot read {path}: {error}") from error
    if not stat.S_ISREG(status.st_mode):
        raise EdgespecError(f"{path} is not a regular file")
    return status.st_size


def _homes(folder: Path) -> list[Path]:
    """A snapshot in the hub's cache links to its repository's blobs, or to those that all share."""
    for above in folder.parents:
        if above.name == "snapshots" and above.parent.name.startswith("models--"):
            return [folder, above.parent / "blobs", above.parent.parent / "blobs"]
    return [folder]


def _check_file(folder: Path, name: str, record: FileRecord) -> None:
    size = size_inside(folder, name)
    if size != record.size:
        state = "truncated" if size < record.size else "altered"
        raise EdgespecError(f"{folder / name} is {state}: it has {size} bytes, not {record.size}")
    if not _SHA256.fullmatch(record.sha256):
        raise EdgespecError(f"{folder / MANIFEST_NAME}: the sha256 of {name} is malformed")


def _check_model(model: StoredModel, file_size: int, where: str) -> None:
    architecture = model.architecture
    check_architecture(architecture, where)
    for plan in (model.kv_bits, model.auto_kv_bits or model.kv_bits):
        if len(plan) != len(architecture.layers) or any(
            bits not in _KV_BITS for pair in plan for bits in pair
        ):
            raise EdgespecError(f"{where}: kv_bits must hold a pair of 4, 8 or 16 for each layer")

    shapes = layout.tensor_shapes(architecture)
    for name in shapes:
        if name not in model.tensors and not layout.is_optional(name):
            raise EdgespecError(f"{where}: tensor {name} is missing")
    if trimmed := model.tensors.get(layout.TRIMMED_HEAD):
        rows = min(max((1, *trimmed.shape[:1])), architecture.vocabulary)
        shapes[layout.TRIMMED_HEAD] = (rows, architecture.hidden)
    _check_tensors(model, shapes, file_size, where)


def _check_early_exit(manifest: Manifest, where: str) -> None:
    if (early_exit := manifest.early_exit) is None:
        return
    order, architecture = early_exit.order, manifest.target.architecture
    if reason := architecture.why_no_early_exit():
        raise EdgespecError(f"{where}: the target cannot skip layers, since {reason}")
    if len(set(order)) < len(order) or max(order, default=0) >= 2 * len(architecture.layers):
        raise EdgespecError(f"{where}: order must hold distinct sublayers of the target")
    if not all(x.speedup >= 1 and x.kl >= 0 and 0 <= x.agreement <= 1 for x in early_exit.losses):
        raise EdgespecError(f"{where}: a loss is out of range")
    if adapters := early_exit.adapters:
        if adapters.rank % BLOCK or not BLOCK <= adapters.rank <= architecture.hidden:
            raise EdgespecError(f"{where}: rank must be a multiple of {BLOCK}, up to hidden")
        shapes = layout.adapter_shapes(order, architecture.hidden, adapters.rank)
        if missing := shapes.keys() - adapters.tensors.keys():
            raise EdgespecError(f"{where}: tensor {min(missing)} is missing")
        _check_tensors(adapters, shapes, manifest.files[adapters.weights].size, where)


def _check_tensors(
    model: StoredModel | Adapters, shapes: dict[str, layout.Shape], file_size: int, where: str
) -> None:
    extents = []
    for name, tensor in model.tensors.items():
        if name not in shapes:
            raise EdgespecError(f"{where}: tensor {name!r:.80} is unknown")
        _check_tensor(tensor, shapes[name], layout.is_routed(name), f"{where}: tensor {name}")
        extents.append((tensor.offset, tensor.offset + tensor.value_bytes, name))
        if tensor.scales_offset is not None:
            extents.append((tensor.scales_offset, tensor.scales_offset + tensor.scale_bytes, name))
    for start, end, name in extents:
        if start % layout.ALIGNMENT:
            raise EdgespecError(f"{where}: tensor {name} is not {layout.ALIGNMENT}-byte aligned")
        if end > file_size:
            raise EdgespecError(f"{where}: tensor {name} runs past the end of {model.weights}")
    for (_, end, first), (start, _, second) in itertools.pairwise(sorted(extents)):
        if start < end:
            raise EdgespecError(f"{where}: tensors {first} and {second} overlap")


def _check_tensor(tensor: Tensor, shape: layout.Shape, is_routed: bool, where: str) -> None:
    if tensor.shape != shape:
        raise EdgespecError(f"{where} has shape {list(tensor.shape[:8])}, not {list(shape)}")
    allowed = layout.MATRIX_PRECISIONS if len(shape) == 2 else ("f32",)
    unit = GGUF_UNITS.get(tensor.precision)
    if unit and len(shape) == 2 and (is_routed or tensor.precision != "mxfp4"):
        if shape[1] % unit[0]:
            raise EdgespecError(f"{where} is {tensor.precision}, whose units do not fill its rows")
    elif tensor.precision not in allowed:
        raise EdgespecError(f"{where} is {tensor.precision}, not {' or '.join(allowed)}")
    if (tensor.scales_offset is not None) != (tensor.precision in ("int4", "int8")):
        raise EdgespecError(f"{where} must have scales exactly when it is int4 or int8")
