"""What is in a bundle. `dataclasses.asdict` of it is the JSON of `edgespec inspect`."""

import math
from dataclasses import dataclass

from edgespec.backends.choice import Hardware
from edgespec.backends.onnx.graphs import cpu_graph
from edgespec.bundle.architecture import Architecture
from edgespec.bundle.graph_names import PACKED
from edgespec.bundle.manifest import Bundle, Loss, Precision, StoredModel
from edgespec.bundle.reading import verify_hashes
from edgespec.bundle.traffic import pass_bytes, trimmed_rows, usual_precision
from edgespec.sources import Facts, Source

_SCALE_BYTES = 2
_VALUE_STRIP = 64  # the native cache stores a head's values in whole strips


@dataclass(frozen=True)
class ModelContents:
    source: str
    architecture: Architecture
    parameters: int
    weights: Precision  # of most matrices
    other_precisions: dict[str, Precision]  # by matrix
    tied_head: bool
    trimmed_head_rows: int | None
    bytes_a_token: int  # weights read in a pass
    untrimmed_bytes_a_token: int
    kv_bits: tuple[tuple[int, int], ...]  # (key, value) by layer
    onnx_kv_bits: int  # on the CPU provider that is installed; other providers use 32
    kv_bytes_a_token: dict[str, int]  # by backend: what one more token adds, windows aside
    graphs: dict[str, str]
    why_no_graph: str | None
    licences: list[str]


@dataclass(frozen=True)
class Contents:
    folder: str
    version: int
    target: ModelContents
    draft: ModelContents | None
    draft_agreement: float | None
    draft_has_own_tokens: bool
    draft_fitting: list[tuple[float, float]]  # (minutes, held-out agreement)
    calibrated: bool  # it has a token ranking and successor tables
    chat_template: bool
    settings: dict[str, str]
    files: dict[str, int]  # sizes
    intact: bool
    damaged: list[str]
    skippable: list[int]  # sublayers, in the order in which early exit skips them
    adapter_rank: int | None
    early_exit_losses: list[Loss]


@dataclass(frozen=True)
class ForeignContents:
    """Of a GGUF file or optimum's export."""

    location: str
    target: Facts
    draft: Facts | None
    calibrated: bool
    backend: str  # by default, on this machine
    backend_reason: str


def read_foreign_contents(source: Source) -> ForeignContents:
    draft = source.draft.facts if source.draft else None
    choice, calibrated = Hardware().choose_for(source), source.tables is not None
    return ForeignContents(
        str(source.location), source.facts, draft, calibrated, choice.backend, choice.reason
    )


def read_contents(bundle: Bundle) -> Contents:
    """Reads every file, to check its hash."""
    manifest, damaged = bundle.manifest, verify_hashes(bundle)
    return Contents(
        folder=str(bundle.folder),
        version=manifest.version,
        target=_model_contents(bundle, manifest.target, "target"),
        draft=_model_contents(bundle, manifest.draft, "draft") if manifest.draft else None,
        draft_agreement=manifest.speculation.draft_agreement if manifest.speculation else None,
        draft_has_own_tokens=manifest.draft_text is not None,
        draft_fitting=list(manifest.speculation.fitting) if manifest.speculation else [],
        calibrated=manifest.speculation is not None,
        chat_template=manifest.text.chat_template is not None,
        settings=manifest.settings,
        files={name: record.size for name, record in manifest.files.items()},
        intact=not damaged,
        damaged=damaged,
        skippable=list(manifest.early_exit.order) if manifest.early_exit else [],
        adapter_rank=manifest.adapters.rank if manifest.adapters else None,
        early_exit_losses=list(manifest.early_exit.losses) if manifest.early_exit else [],
    )


def _model_contents(bundle: Bundle, model: StoredModel, role: str) -> ModelContents:
    matrices = {name: t.precision for name, t in model.tensors.items() if len(t.shape) == 2}
    usual = usual_precision(model)
    distinct = [tensor for name, tensor in model.tensors.items() if name != "trimmed_head"]
    return ModelContents(
        source=model.source,
        architecture=model.architecture,
        parameters=sum(math.prod(tensor.shape) for tensor in distinct),
        weights=usual,
        other_precisions={name: other for name, other in matrices.items() if other != usual},
        tied_head="head" not in model.tensors,
        trimmed_head_rows=trimmed_rows(model) or None,
        bytes_a_token=pass_bytes(model, trimmed_rows(model)),
        untrimmed_bytes_a_token=pass_bytes(model),
        kv_bits=model.kv_bits,
        onnx_kv_bits=_onnx_kv_bits(bundle, model),
        kv_bytes_a_token=_kv_bytes_a_token(bundle, model),
        graphs=model.graphs,
        why_no_graph=model.why_no_graph(),
        licences=[name for name in bundle.manifest.files if name.startswith(f"licences/{role}/")],
    )


def _onnx_kv_bits(bundle: Bundle, model: StoredModel) -> int:
    return 8 if cpu_graph(bundle, model) == PACKED else 32


def _kv_bytes_a_token(bundle: Bundle, model: StoredModel) -> dict[str, int]:
    native, architecture = 0, model.architecture
    for index, a in architecture.cached.items():
        widths = a.head_dim, a.head_dim + -a.head_dim % _VALUE_STRIP
        for entries, bits in zip(widths, model.kv_bits[index], strict=True):
            native += a.kv_heads * (entries * bits // 8 + (_SCALE_BYTES if bits < 16 else 0))
    if not model.graphs:
        return {"native": native}
    entries = sum(2 * a.kv_heads * a.head_dim for a in architecture.attention.values())
    return {"native": native, "onnx": entries * _onnx_kv_bits(bundle, model) // 8}
