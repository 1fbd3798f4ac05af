from collections.abc import Sequence as Items

import numpy as np
from numpy.typing import NDArray

MAX_ROWS: int

def kernel_sets() -> list[str]:
    """Those that this build has and this CPU runs, slowest first."""

def top(logits: NDArray[np.float32], k: int, /) -> tuple[list[list[int]], list[list[float]]]: ...
def dequantize(
    format: str, values: NDArray[np.uint8], scales: NDArray[np.uint16], out: NDArray[np.float32], /
) -> None: ...
def time_reads(pool: Pool, mebibytes: int, repeats: int, /) -> list[float]: ...
def time_dots(pool: Pool, kernels: str, repeats: int, /) -> list[float]: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...
    @property
    def busy_seconds(self) -> float:
        """Spent in its work so far. The rest of a step is Python's."""

class Rope:
    def __init__(self, frequencies: Items[float], scale: float, /) -> None: ...

class AttentionShape:
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        softcap: float,
        window: int,
        rope: int,
        key_bits: int,
        value_bits: int,
        key_bias: Items[float],
        kv_source: int,
        gated: bool,
        keys_as_values: bool,
        normalizes_values: bool,
        query_growth: float,
        query_period: int,
    ) -> None: ...

class ConvolutionShape:
    def __init__(self, taps: int, /) -> None: ...

class DeltaShape:
    def __init__(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int, /
    ) -> None: ...

class DenseShape:
    def __init__(
        self, intermediate: int, gelu: bool, limit: float, steepness: float, /
    ) -> None: ...

class ExpertsShape:
    def __init__(
        self,
        count: int,
        used: int,
        each: DenseShape,
        shared: DenseShape,
        sigmoid: bool,
        normalized: bool,
        scale: float,
        /,
    ) -> None: ...

class LayerShape:
    def __init__(
        self,
        mixer: AttentionShape | ConvolutionShape | DeltaShape,
        ffn: DenseShape | ExpertsShape,
        /,
    ) -> None: ...

class Shape:
    def __init__(
        self,
        hidden: int,
        vocabulary: int,
        context: int,
        norm_epsilon: float,
        embedding_scale: float,
        logit_softcap: float,
        salient_share: float,
        adapter_rank: int,
        layers: list[LayerShape],
        ropes: list[Rope],
        formats: dict[str, str],
        layer_embedding: int,
        fused: int,
        unfused: int,
        wide_attention: bool,
        borrows_cache: bool,
    ) -> None: ...

class Model:
    def __init__(
        self, shape: Shape, packed_or_target: NDArray[np.uint8] | Model = ..., /
    ) -> None: ...
    @property
    def packed(self) -> NDArray[np.uint8]: ...
    def set_vector(self, name: str, values: NDArray[np.float32], /) -> None: ...
    def set_rows(
        self,
        pool: Pool,
        name: str,
        first_row: int,
        values: NDArray[np.uint8],
        scales: NDArray[np.uint16],
        /,
    ) -> bool:
        """False if any is not finite."""
    def embeddings(self, tokens: Items[int], out: NDArray[np.float32], /) -> None: ...
    def trim_head(self, tokens: Items[int], /) -> None: ...

class PagePool:
    @property
    def bytes_in_use(self) -> int: ...

class Sequence:
    def __init__(self, model: Model, pages: PagePool, pool: Pool, /) -> None: ...
    @property
    def length(self) -> int: ...
    @property
    def kv_bytes(self) -> int: ...
    @property
    def head_rows(self) -> int: ...
    def bytes_beyond(self, other: Sequence, /) -> int: ...
    def reachable(self, length: int, /) -> int: ...
    def fork(self) -> Sequence: ...
    def commit(self, path: Items[int], /) -> None: ...
    def truncate(self, length: int, /) -> int: ...
    def end_prompt(self) -> None: ...
    def save_pages(self, start: int, end: int, /) -> bytes: ...
    def load_pages(self, start: int, end: int, pages: bytes, /) -> None: ...
    def resume(self, length: int, /) -> int: ...
    def extend_head(self, keep: int, tokens: Items[int], /) -> None: ...

# sequence, tokens, parents, logits, steps, stream, taps, tapped, inputs, settled, lender:
# as in native/forward.h
_Floats = NDArray[np.float32]
_Segment = tuple[
    Sequence, Items[int], Items[int], _Floats,
    NDArray[np.uint8] | None, _Floats | None, Items[int], _Floats | None, _Floats | None,
    int, Sequence | None,
]  # fmt: skip

class Batch:
    def __init__(self, model: Model, pool: Pool, kernels: str, /) -> None: ...
    def forward(self, segments: Items[_Segment], /) -> None: ...
    def adopt(self, segment: _Segment, entries: _Floats, /) -> None: ...
    def fuse(self, x: _Floats, out: _Floats, inverse: bool, /) -> None: ...
