"""Which architectures the backends can run."""

from dataclasses import dataclass

from edgespec.bundle.architecture import (
    Architecture,
    Attention,
    DeltaNet,
    Experts,
    FeedForward,
    Mixer,
)
from edgespec.bundle.manifest import BLOCK
from edgespec.errors import EdgespecError

MAX_LAYERS = 512
MAX_WIDTH = 1 << 17
MAX_HEADS = 1024
MAX_HEAD_DIM = 512
MAX_VOCABULARY = 1 << 21
MAX_CONTEXT = 1 << 24
MAX_ROTARIES = 8
MAX_EXPERTS = 1024
MAX_TAPS = 16
# Runtimes compute in float32, where anything outside these is zero or infinite after one product.
SMALLEST_FACTOR, LARGEST_FACTOR = 1e-18, 1e18


def check_architecture(architecture: Architecture, where: str) -> None:
    """Refuse numbers that no backend can run. `where` begins the message."""
    check, a = _Check(where), architecture
    check.within("vocabulary", a.vocabulary, 1, MAX_VOCABULARY)
    check.within("context", a.context, 1, MAX_CONTEXT)
    check.within("the number of layers", len(a.layers), 1, MAX_LAYERS)
    check.within("the number of rotaries", len(a.rotaries), 0, MAX_ROTARIES)
    check.within("norm_epsilon", a.norm_epsilon, SMALLEST_FACTOR, 1)
    check.factor("embedding_scale", a.embedding_scale)
    check.factor("attention_softcap", a.attention_softcap or 1)
    check.factor("logit_softcap", a.logit_softcap or 1)
    check.factor("query_growth", a.query_growth or 1)
    check.within("query_period", a.query_period, 1, MAX_CONTEXT)
    check.in_blocks("hidden", a.hidden)
    check.in_blocks("layer_embedding", a.layer_embedding or BLOCK)
    for index in (layer.rotary for layer in a.layers if layer.rotary is not None):
        check.within("a layer's rotary", index, 0, len(a.rotaries) - 1)
    for mixer, ffn in zip(a.mixers, a.ffns, strict=True):
        check.mixer(mixer)
        check.ffn(ffn)
    for index in a.attention.keys() - a.cached.keys():
        check.sharing(a, index)
    for rotary in a.rotaries:
        pairs = len(rotary.frequencies)
        check.within("the number of rotary frequencies", pairs, 1, MAX_HEAD_DIM // 2)
        check.factor("a rotary's scale", rotary.scale)
        for frequency in rotary.frequencies:
            check.within("a rotary frequency", frequency, 0, LARGEST_FACTOR)
    if a.mtp:
        check_architecture(a.of_mtp(), f"{where}: mtp")


@dataclass(frozen=True)
class _Check:
    where: str

    def within(self, name: str, value: float, lowest: float, highest: float) -> None:
        if not lowest <= value <= highest:
            raise EdgespecError(f"{self.where}: {name} is {value}, outside {lowest} to {highest}")

    def factor(self, name: str, value: float) -> None:
        self.within(name, value, SMALLEST_FACTOR, LARGEST_FACTOR)

    def in_blocks(self, name: str, width: int) -> None:
        if width % BLOCK:
            raise EdgespecError(
                f"{self.where}: the {name} size, {width}, is not a multiple of {BLOCK}"
            )
        self.within(name, width, BLOCK, MAX_WIDTH)

    def heads(self, names: tuple[str, str], heads: int, shared: int) -> None:
        self.within(names[0], heads, 1, MAX_HEADS)
        self.within(names[1], shared, 1, heads)
        if heads % shared:
            raise EdgespecError(
                f"{self.where}: {heads} {names[0]} cannot share {shared} {names[1]} evenly"
            )

    def mixer(self, mixer: Mixer) -> None:
        if isinstance(mixer, Attention):
            self.heads(("heads", "kv_heads"), mixer.heads, mixer.kv_heads)
            self.within("head_dim", mixer.head_dim, 2, MAX_HEAD_DIM)
            self.factor("attention_scale", mixer.scale)
            self.within("a layer's window", mixer.window, 0, MAX_CONTEXT)
            self.in_blocks("heads * head_dim", mixer.heads * mixer.head_dim)
            if mixer.head_dim % 2:
                raise EdgespecError(f"{self.where}: head_dim is {mixer.head_dim}, and must be even")
            self.within("the number of rotary frequencies", mixer.pairs, 0, mixer.head_dim // 2)
            return
        self.within("the convolution's length", mixer.taps, 1, MAX_TAPS)
        if isinstance(mixer, DeltaNet):
            self.heads(("value_heads", "key_heads"), mixer.value_heads, mixer.key_heads)
            self.within("key_dim", mixer.key_dim, 1, MAX_HEAD_DIM)
            self.within("value_dim", mixer.value_dim, 1, MAX_HEAD_DIM)
            self.in_blocks("value_heads * value_dim", mixer.value_heads * mixer.value_dim)

    def ffn(self, ffn: FeedForward) -> None:
        if not isinstance(ffn, Experts):
            self.in_blocks("ffn", ffn.intermediate)
            return
        self.within("the number of experts", ffn.count, 1, MAX_EXPERTS)
        self.within("the number of experts for a token", ffn.used, 1, ffn.count)
        self.in_blocks("expert", ffn.intermediate)
        self.in_blocks("shared expert", ffn.shared or BLOCK)
        for name, value in ("scale", ffn.scale), ("limit", ffn.limit), ("steepness", ffn.steepness):
            self.factor(f"the experts' {name}", value or 1)

    def sharing(self, a: Architecture, index: int) -> None:
        def cache(of: Attention) -> tuple[int, int, int]:
            return of.kv_heads, of.head_dim, of.window

        own = a.attention[index]
        source = next((m for i, m in a.cached.items() if i == own.kv_source and i < index), None)
        if not source or cache(source) != cache(own):
            raise EdgespecError(f"{self.where}: layer {index} has no lower layer's cache to share")
