"""What a bundle's manifest describes. `docs/bundle-format.md` is the reference."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from edgespec.bundle.architecture import Architecture
from edgespec.integrity import OpenFile

MANIFEST_NAME = "edgespec.json"
VERSION = 3  # the earlier ones lack only fields that have defaults
BLOCK = 32  # weights that share one scale

Precision = Literal["int4", "int8", "f16", "f32", "iq4_xs", "iq4_nl", "q5_0", "q6_k", "mxfp4"]
BITS: dict[Precision, int] = {"int4": 4, "int8": 8, "f16": 16, "f32": 32}
# The others lie as in a GGUF file: in units of so many weights, and so many bytes.
GGUF_UNITS: dict[Precision, tuple[int, int]] = {
    "iq4_xs": (256, 136),
    "iq4_nl": (32, 18),
    "q5_0": (32, 22),
    "q6_k": (256, 210),
    "mxfp4": (32, 17),
}
Method = Literal["skipdecode", "paper-order skipdecode", "lora-drop"]


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies in its model's weight file, row-major and little-endian.

    Matrices are [outputs, inputs]. Integer values are unsigned with a zero point of 8 or 128, low
    nibble first, and have float16 scales [outputs, inputs / BLOCK]: the layout of MatMulNBits.
    """

    precision: Precision
    shape: tuple[int, ...]
    offset: int
    scales_offset: int | None = None

    @property
    def format(self) -> str:
        """How the native backend reads its rows."""
        return self.precision.upper() if self.precision in GGUF_UNITS else self.precision

    @property
    def value_bytes(self) -> int:
        weights, size = GGUF_UNITS.get(self.precision) or (8, BITS[self.precision])
        return math.prod(self.shape) * size // weights

    @property
    def scale_bytes(self) -> int:
        return 0 if self.scales_offset is None else math.prod(self.shape) // BLOCK * 2

    @property
    def nbytes(self) -> int:
        return self.value_bytes + self.scale_bytes


@dataclass(frozen=True)
class StoredModel:
    """One model: a weight file, and the ONNX graphs over it.

    `layout.tensor_shapes` names its tensors. `head` is absent when it is tied to the embedding.
    Vectors are f32, and every norm is x / rms(x) * weight. A draft may have `trimmed_head`: the
    head's rows for the first tokens of its ranking, which its graphs use instead.
    """

    source: str  # a hub id, or a folder's name
    architecture: Architecture
    weights: str  # file name
    tensors: dict[str, Tensor]
    graphs: dict[str, str]  # kind -> file name
    kv_bits: tuple[tuple[int, int], ...]  # (key, value) by layer: 16, 8 or 4
    auto_kv_bits: tuple[tuple[int, int], ...] | None = None  # what `auto` chose, if it was measured
    zipcache: bool = False  # with 4 bits, a prompt's most attended tokens stay precise
    fingerprint: str | None = None  # of the source's weights and configuration

    def why_no_graph(self) -> str | None:
        kinds = sorted({tensor.precision for tensor in self.tensors.values()} & GGUF_UNITS.keys())
        unread = f"ONNX Runtime cannot read its {kinds[0]} weights" if kinds else None
        return self.architecture.why_no_graph() or unread


@dataclass(frozen=True)
class Text:
    tokenizer: str  # file name of a tokenizer.json
    chat_template: str | None  # file name
    special_tokens: dict[str, str]  # template variables such as bos_token
    stop_tokens: tuple[int, ...]
    sampling: dict[str, float] = field(default_factory=dict)  # that the model's makers advise


@dataclass(frozen=True)
class Speculation:
    """What export learnt from the target's answers to the calibration prompts."""

    tables: str  # file name of the token ranking and the successor tables
    draft_agreement: float | None = None  # how often the draft's first choice was the target's
    draft_tables: str | None = None  # file name of the ranking of a draft with its own tokenizer
    # Of a fitted draft: (minutes, agreement on held-out answers), from before the fitting on.
    fitting: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True)
class Adapters:
    """Low-rank stand-ins for the target's sublayers, with a weight file of their own.

    Tensors: for sublayer s, `adapters.s.` + `norm`, `in`, `out`, `bias`, `carry`. The estimate of
    its update is out(in(x / rms(x) * norm)) + bias.
    """

    rank: int
    weights: str  # file name
    tensors: dict[str, Tensor]
    # If they were distilled: (minutes, agreement on held-out answers), from before that on.
    fitting: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True)
class Loss:
    """How one setting compared with the full model, on calibration answers."""

    method: Method
    speedup: float  # by bytes
    kl: float
    agreement: float


@dataclass(frozen=True)
class EarlyExit:
    """Sublayer 2i is layer i's attention, and 2i + 1 its feed-forward half."""

    order: tuple[int, ...]  # the sublayers that may be skipped, the least missed first
    losses: tuple[Loss, ...]
    adapters: Adapters | None = None  # one for each sublayer of `order`


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    target: StoredModel
    text: Text
    draft: StoredModel | None = None
    speculation: Speculation | None = None
    settings: dict[str, str] = field(default_factory=dict)  # how it was exported; for people only
    files: dict[str, FileRecord] = field(default_factory=dict)  # every file but the manifest
    version: int = VERSION
    early_exit: EarlyExit | None = None
    seal: str | None = None  # the manifest's own size and hash
    draft_text: Text | None = None  # of a draft whose tokens are not the target's

    @property
    def adapters(self) -> Adapters | None:
        return self.early_exit.adapters if self.early_exit else None

    def adapters_of(self, model: StoredModel) -> Adapters | None:
        return self.adapters if self.is_target(model) else None

    def is_target(self, model: StoredModel) -> bool:
        return model.weights == self.target.weights

    def text_of(self, model: StoredModel) -> Text:
        return self.text if self.is_target(model) else self.draft_text or self.text

    @property
    def used_files(self) -> list[str]:
        """Those that running the model may read."""
        texts = filter(None, (self.text, self.draft_text))
        used = [name for text in texts for name in (text.tokenizer, text.chat_template)]
        if self.speculation:
            used += [self.speculation.tables, self.speculation.draft_tables]
        used.append(self.adapters.weights if self.adapters else None)
        for model in filter(None, (self.target, self.draft)):
            used += [model.weights, *model.graphs.values()]
        return [name for name in used if name is not None]


@dataclass(frozen=True)
class Bundle:
    """A checked manifest and the folder that it describes."""

    folder: Path
    manifest: Manifest
    held: Mapping[str, OpenFile] = field(default_factory=dict, compare=False, repr=False)

    def file(self, name: str) -> OpenFile:
        return self.held.get(name) or OpenFile(self.folder / name)
