from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MAX_ROWS: int

def kernel_sets() -> list[str]:
    """Those that this build has and this CPU runs, slowest first."""

def top(logits: NDArray[np.float32], k: int, /) -> tuple[list[list[int]], list[list[float]]]: ...
def time_reads(pool: Pool, mebibytes: int, repeats: int, /) -> list[float]: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...

class Rotary:
    def __init__(self, frequencies: Sequence[float], scale: float, /) -> None: ...

class LayerShape:
    def __init__(
        self, window: int, rotary: int, key_bits: int, value_bits: int, key_bias: Sequence[float], /
    ) -> None: ...

class Shape:
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_epsilon: float
    attention_scale: float
    embedding_scale: float
    attention_softcap: float
    logit_softcap: float
    gelu: bool
    salient_share: float
    adapter_rank: int
    layers: list[LayerShape]
    rotaries: list[Rotary]
    matrix_bits: dict[str, int]

class Decoder:
    def __init__(self, pool: Pool, kernels: str, shape: Shape, /) -> None: ...
    @property
    def length(self) -> int: ...
    @property
    def kv_bytes(self) -> int: ...
    def set_vector(self, name: str, values: NDArray[np.float32], /) -> None: ...
    def set_rows(
        self, name: str, first_row: int, values: NDArray[np.uint8], scales: NDArray[np.uint16], /
    ) -> None: ...
    def trim_head(self, keep: int, tokens: Sequence[int], /) -> None: ...
    def forward(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        logits: NDArray[np.float32],
        steps: NDArray[np.uint8] | None = None,
        stream: NDArray[np.float32] | None = None,
        /,
    ) -> None: ...
    def commit(self, path: Sequence[int], /) -> None: ...
    def truncate(self, length: int, /) -> int: ...
    def end_prompt(self) -> None: ...
