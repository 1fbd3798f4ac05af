"""llama.cpp's own quantisations, read on the same tokens as the model."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgespec.backends.choice import Hardware
from edgespec.backends.contract import Logits
from edgespec.backends.native.extension import why_not_native
from edgespec.backends.pending import shared_length
from edgespec.bundle.reading import Tensors
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.gguf.header import GgufHeader, read_header
from edgespec.gguf.source import GgufFile
from edgespec.options import check_choice
from edgespec.progress import Progress
from edgespec.report.peers.contract import PeerAbsent, PeerSetup
from edgespec.report.peers.gguf_files import calibrated_gguf_file
from edgespec.report.peers.llama_api import Attention, Context, Weights, library
from edgespec.report.quality.divergence import Reader
from edgespec.report.quality.figures import Contender, Divergence
from edgespec.runtime.sequence import CachedSequence

_ENGINE = "llama.cpp"
_USUAL = ("Q4_0", "IQ4_XS", "Q4_K_M", "Q5_K_M")  # what people download at 4 to 5 bits
_WEIGHTS = (
    *("F16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1"),
    *("Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
_CACHE_BITS = {"f16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5}


@dataclass(frozen=True)
class Quantisation:
    weights: str
    cache: str = "f16"

    def __str__(self) -> str:
        return f"{_ENGINE}:{self.weights}" + ("" if self.cache == "f16" else f"/{self.cache}")


def parse_quantisations(text: str) -> list[Quantisation]:
    """From `llama.cpp[:WEIGHTS[/CACHE]],...`."""
    chosen = []
    for entry in filter(None, map(str.strip, text.split(","))):
        engine, _, types = entry.partition(":")
        if engine != _ENGINE:
            raise UsageError(f"--against takes {_ENGINE}[:WEIGHTS[/CACHE]], not {entry!r}")
        weights, _, cache = types.partition("/")
        kinds = [weights.upper()] if weights else _USUAL
        chosen += [Quantisation(kind, cache.lower() or "f16") for kind in kinds]
        check_choice("llama.cpp's weight type", chosen[-1].weights, _WEIGHTS)
        check_choice("llama.cpp's cache type", chosen[-1].cache, tuple(_CACHE_BITS))
    return list(dict.fromkeys(chosen))


def measure_quantisation(
    quantisation: Quantisation,
    checkpoint: Checkpoint,
    setup: PeerSetup,
    score: Callable[[Reader, str], dict[str, Divergence]],
    progress: Progress,
) -> Contender:
    """`score` is also given the name of what it runs."""
    # A quantised value cache needs flash attention, which would sum f16 values less exactly.
    attention, name = Attention(quantisation.cache != "f16", quantisation.cache), str(quantisation)
    try:
        library()  # before a conversion that nothing could read
        path = calibrated_gguf_file(checkpoint, quantisation.weights, setup, progress)
        with contextlib.closing(Weights(path)) as weights:
            context = weights.context(attention, setup.context, setup.threads)
            divergence = score(_Reader(context), name)
    except PeerAbsent as error:
        return Contender(name, absent=str(error))
    shape = checkpoint.architecture
    cached_values = sum(2 * mixer.kv_heads * mixer.head_dim for mixer in shape.cached.values())
    on_native = {}
    # llama.cpp's arithmetic can lose more than a file's rounding, which would flatter ours.
    if quantisation.cache == "f16" and (tensors := _native_tensors(path)):
        backend = Hardware(threads=setup.threads).open_native(tensors, setup.context)
        with contextlib.closing(backend):
            on_native = score(CachedSequence(backend), f"{name} on native")
    return Contender(
        name,
        file_bytes=path.stat().st_size,
        kv_bytes_per_token=cached_values * _CACHE_BITS[quantisation.cache] / 8,
        divergence=divergence,
        weight_bytes=stored_bytes(read_header(path)),
        divergence_on_native=on_native,
    )


def stored_bytes(header: GgufHeader) -> int:
    return sum(tensor.nbytes for tensor in header.tensors.values())


def _native_tensors(path: Path) -> Tensors | None:
    try:
        return None if why_not_native() else GgufFile(path).tensors
    except EdgespecError:  # as for a file that was written with no tokenizer
        return None


class _Reader:
    def __init__(self, context: Context) -> None:
        self._context = context

    def rewind(self, wanted: Sequence[int]) -> int:
        self._context.truncate(shared_length(self._context.tokens, wanted))
        return len(self._context.tokens)

    def append(self, tokens: Sequence[int], outputs: int) -> Logits:
        return self._context.run(tokens, max(outputs, 1))[:outputs]

    def end_prompt(self) -> None:
        """llama.cpp treats a prompt's cache like any other."""
