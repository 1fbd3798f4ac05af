"""A bundle's very weights as a torch model, whose scales and adapters gradients can reach."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from edgespec.bundle.architecture import Attention
from edgespec.bundle.layout import MTP, head_name
from edgespec.bundle.reading import Tensors
from edgespec.export.training.loop import training_device
from edgespec.export.training.product import Product, fastest_dtype
from edgespec.quant.grid import GRIDS, Quantized, as_floats, dequantize

# Given a sublayer, the stream, and what computes its update of some rows: the update of them all.
Router = Callable[[int, torch.Tensor, Callable[[torch.Tensor], torch.Tensor]], torch.Tensor]


def every_row(_: int, stream: torch.Tensor, update: Callable[..., torch.Tensor]) -> torch.Tensor:
    return update(torch.arange(len(stream), device=stream.device))


class Network:
    """Of dense attention layers: see `why_not_trainable`."""

    def __init__(self, tensors: Tensors) -> None:
        self.device = training_device()
        self._dtype = fastest_dtype(self.device)
        self.architecture, self._head = (
            tensors.description.architecture,
            head_name(tensors.description.tensors),
        )
        # A rounded matrix is its levels [rows, units, weights] times its factors [rows, units].
        self._levels: dict[str, torch.Tensor] = {}
        self.factors: dict[str, torch.Tensor] = {}  # and every other tensor, whole
        self.gains: dict[str, torch.Tensor] = {}  # for those that are trained: the share added
        for name, tensor in tensors.description.tensors.items():
            if name.startswith(MTP):
                continue
            stored = tensors.read(name, slice(0, tensor.shape[0]))
            if tensor.precision not in GRIDS:
                self.factors[name] = self.tensor(as_floats(tensor.precision, stored))
                continue
            rounded = Quantized.of(tensor.precision, stored)
            bare = Quantized(rounded.codes, np.ones_like(rounded.scales), rounded.gguf_type)
            levels = dequantize(bare).reshape(*rounded.scales.shape, -1)
            self._levels[name] = self.tensor(levels.astype(np.int16))
            self.factors[name] = self.tensor(rounded.scales.astype(np.float32))

    @property
    def rounded(self) -> list[str]:
        return list(self._levels)

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        usual, self._dtype = self._dtype, torch.float32
        try:
            yield
        finally:
            self._dtype = usual

    def tensor(self, array: Any) -> torch.Tensor:
        return torch.as_tensor(array, device=self.device)

    def logits(
        self, tokens: Sequence[int], outputs: int, route: Router = every_row
    ) -> torch.Tensor:
        """[outputs, vocabulary], for the last tokens."""
        a, ids = self.architecture, self.tensor(tokens)
        stream = self._factor("embedding")[ids]
        if "embedding" in self._levels:
            stream = (self._levels["embedding"][ids] * stream[..., None]).flatten(1)
        stream = stream * a.embedding_scale
        for sublayer in range(2 * len(a.layers)):
            block = self._dense if sublayer % 2 else self._attention
            stream = stream + route(
                sublayer,
                stream,
                lambda rows: block(sublayer // 2, stream[rows], rows),  # noqa: B023
            )
        logits = self._project(self._head, self._norm("norm", stream[len(ids) - outputs :]))
        return self.capped(logits)

    def capped(self, logits: torch.Tensor) -> torch.Tensor:
        return _soft_cap(logits, self.architecture.logit_softcap)

    def normalized(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.architecture.norm_epsilon)

    def _dense(self, layer: int, x: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        prefix = f"layers.{layer}."
        gate = self._project(prefix + "gate", x := self._norm(prefix + "ffn_norm", x))
        is_silu = self.architecture.activation == "silu"
        gate = functional.silu(gate) if is_silu else functional.gelu(gate, approximate="tanh")
        update = self._project(prefix + "down", gate * self._project(prefix + "up", x))
        return self._norm(prefix + "ffn_out_norm", update)

    def _attention(self, layer: int, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        a, prefix = self.architecture.attention[layer], f"layers.{layer}."
        x = self._norm(prefix + "attention_norm", x)
        q, k, v = (self._project(prefix + p, x).view(len(x), -1, a.head_dim) for p in "qkv")
        q = self._rotated(a, self._norm(prefix + "q_norm", q), positions)
        k = self._rotated(a, self._norm(prefix + "k_norm", k), positions)
        if growth := self.architecture.query_growth:
            periods = positions // self.architecture.query_period
            q = q * (1 + growth * periods.log1p())[:, None, None]
        grouped = q.view(len(x), a.kv_heads, -1, a.head_dim)
        scores = _soft_cap(torch.einsum("thgd,shd->hgts", grouped * a.scale, k), a.softcap)
        behind = positions[:, None] - positions
        scores = scores.masked_fill((behind < 0) | (behind >= (a.window or torch.inf)), -torch.inf)
        mixed = torch.einsum("hgts,shd->thgd", scores.softmax(dim=-1), v).flatten(1)
        return self._norm(prefix + "attention_out_norm", self._project(prefix + "o", mixed))

    def _rotated(self, a: Attention, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if not (rope := a.rope):
            return x
        angles = positions[:, None, None] * self.tensor(np.array(rope.frequencies, np.float32))
        cosines, sines, pairs = angles.cos() * rope.scale, angles.sin() * rope.scale, a.pairs
        first, second, rest = x.split([pairs, pairs, a.head_dim - 2 * pairs], dim=-1)
        turned = first * cosines - second * sines, second * cosines + first * sines
        return torch.cat([*turned, rest], dim=-1)

    def _norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return self.normalized(x) * self._factor(name) if name in self.factors else x

    def _project(self, name: str, x: torch.Tensor) -> torch.Tensor:
        factors, levels = self._factor(name), self._levels.get(name)
        y = x @ factors.T if levels is None else Product.apply(x, factors, levels, self._dtype)
        return y + self.factors[f"{name}_bias"] if f"{name}_bias" in self.factors else y

    def _factor(self, name: str) -> torch.Tensor:
        factor = self.factors[name]
        return factor * (1 + self.gains[name]) if name in self.gains else factor


def _soft_cap(x: torch.Tensor, cap: float | None) -> torch.Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def divergence(logits: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The mean KL of the rows."""
    found, wanted = logits.log_softmax(dim=1), wanted.log_softmax(dim=1)
    return functional.kl_div(found, wanted, reduction="batchmean", log_target=True)
