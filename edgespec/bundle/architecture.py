"""A decoder's description, with the differences between model families already absorbed."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal


@dataclass(frozen=True)
class Yarn:
    theta: float
    factor: float
    original_context: int
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True)
class Rotary:
    """Pair i of a head, (x[i], x[i + pairs]), rotates by position * frequencies[i]."""

    frequencies: tuple[float, ...]  # one a pair; dimensions past 2 * pairs do not rotate
    scale: float = 1.0  # multiplies cosine and sine
    yarn: Yarn | None = field(default=None, compare=False)  # what gave them, for writing GGUF


@dataclass(frozen=True)
class Attention:
    """A kind of mixer. `Architecture.mixers` makes these."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    softcap: float
    window: int
    rope: Rotary | None
    kv_source: int | None = None
    keys_as_values: bool = False

    @property
    def pairs(self) -> int:
        """Of a head's channels, that rope rotates."""
        return len(self.rope.frequencies) if self.rope else 0


@dataclass(frozen=True)
class Convolution:
    """A kind of mixer: LFM2's gated short convolution."""

    taps: int


@dataclass(frozen=True)
class DeltaNet:
    """A kind of mixer: the gated delta rule. Value head i has key head i % key_heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        """Of its convolution: the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class Dense:
    """A kind of feed-forward part."""

    intermediate: int


@dataclass(frozen=True)
class Experts:
    """A kind of feed-forward part. Each token goes through `used` of them."""

    count: int
    used: int
    intermediate: int
    shared: int = 0  # the width of one more, which every token goes through
    gating: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # the chosen experts' weights sum to 1, before `scale`
    scale: float = 1.0
    # With a limit, the activation is g * sigmoid(steepness * g) * (up + 1), both clamped to it.
    limit: float = 0.0
    steepness: float = 1.0


Mixer = Attention | Convolution | DeltaNet
FeedForward = Dense | Experts


@dataclass(frozen=True)
class Layer:
    window: int = 0  # positions that a token sees, itself included; 0 is all
    rotary: int | None = 0  # index into Architecture.rotaries
    # Where these are None, the layer has the architecture's.
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    ffn: int | None = None
    attention_scale: float | None = None
    kv_source: int | None = None  # the layer whose keys and values it reads, in place of its own
    keys_as_values: bool = False  # before their norm and rotation
    convolution: Convolution | None = None  # either of these takes attention's place
    delta_net: DeltaNet | None = None
    experts: Experts | None = None


@dataclass(frozen=True)
class Architecture:
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    norm_epsilon: float
    attention_scale: float
    layers: tuple[Layer, ...]
    rotaries: tuple[Rotary, ...]
    activation: Literal["silu", "gelu_tanh"] = "silu"
    embedding_scale: float = 1.0
    attention_softcap: float = 0.0  # 0 is none
    logit_softcap: float = 0.0
    gated_attention: bool = False  # in `q`, each head's rows are followed by those of its gate
    normalizes_values: bool = False
    # Queries grow by 1 + growth * log(1 + floor(position / period)).
    query_growth: float = 0.0
    query_period: int = 1
    layer_embedding: int = 0  # the width of each layer's own embedding of the token
    mtp: Layer | None = None  # a further layer, which only drafts

    @cached_property
    def mixers(self) -> list[Mixer]:
        """By layer. Whatever runs a model reads its shapes here and in `ffns`."""
        return [each.convolution or each.delta_net or self._attention(each) for each in self.layers]

    @cached_property
    def ffns(self) -> list[FeedForward]:
        return [layer.experts or Dense(layer.ffn or self.ffn) for layer in self.layers]

    @cached_property
    def attention(self) -> dict[int, Attention]:
        """Those of the mixers, by layer."""
        return {i: each for i, each in enumerate(self.mixers) if isinstance(each, Attention)}

    @property
    def cached(self) -> dict[int, Attention]:
        """Those that have keys and values of their own."""
        return {i: each for i, each in self.attention.items() if each.kv_source is None}

    @property
    def is_recurrent(self) -> bool:
        return len(self.attention) < len(self.layers)

    @property
    def experts(self) -> Experts | None:
        """The first layer's that has any."""
        return next((layer.experts for layer in self.layers if layer.experts), None)

    @property
    def has_published_head(self) -> bool:
        """Qwen3.5's and Gemma 4's draft heads read the state that the model's own head does."""
        return self.gated_attention or self.normalizes_values

    def why_no_early_exit(self) -> str | None:
        if self.is_recurrent:
            return "it has recurrent layers"
        if self.normalizes_values or self.layer_embedding or len(self.cached) < len(self.layers):
            return "its layers share caches, or end in steps that cannot be left out"
        return None

    def why_not_trainable(self) -> str | None:
        is_dense = not (self.why_no_early_exit() or self.experts or self.gated_attention)
        return None if is_dense else "edgespec trains only plain attention and feed-forward layers"

    def why_no_graph(self) -> str | None:
        if self.is_recurrent:
            return "stock operators cannot take a recurrent state through a tree of tokens"
        if self.experts:
            return "no operator that every provider has runs only the chosen experts"
        if self.gated_attention:
            return "edgespec writes none for gated attention"
        return None

    def of_mtp(self) -> Architecture:
        """The drafting layer, as a model of its own."""
        assert self.mtp
        return replace(self, layers=(self.mtp,), mtp=None)

    def with_residual_scale(self, scale: float) -> Architecture:
        """The same function where each update is multiplied by `scale`, in a stream divided by it.

        Norms undo the division, but for their epsilon.
        """
        return replace(
            self,
            embedding_scale=self.embedding_scale / scale,
            norm_epsilon=self.norm_epsilon / scale**2,
        )

    def _attention(self, layer: Layer) -> Attention:
        return Attention(
            layer.heads or self.heads,
            layer.kv_heads or self.kv_heads,
            layer.head_dim or self.head_dim,
            layer.attention_scale or self.attention_scale,
            self.attention_softcap,
            layer.window,
            None if layer.rotary is None else self.rotaries[layer.rotary],
            layer.kv_source,
            layer.keys_as_values,
        )
