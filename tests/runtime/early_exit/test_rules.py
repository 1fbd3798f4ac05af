"""Each method against its rule, written out a token at a time."""

import numpy as np
import pytest

import edgespec
from edgespec import LoRADrop, SkipDecode
from edgespec.bundle.reading import read_tensor
from edgespec.bundle.traffic import pass_bytes
from edgespec.quant.grid import Quantized, dequantize

TOKENS = np.random.default_rng(0).integers(3, 320, 60).tolist()
PROMPT = 11
HALVES = (("attention_norm", "q", "k", "v", "o"), ("ffn_norm", "gate", "up", "down"))


def rms(x):
    return float(np.sqrt(np.square(x).mean()))


class Rendering:
    def __init__(self, bundle):
        manifest = bundle.manifest
        self.a, self.order, self.w = manifest.target.architecture, manifest.early_exit.order, {}
        for store in (manifest.target, manifest.adapters):
            for name in store.tensors:
                values, scales = read_tensor(bundle, store, name)
                exact = values if scales is None else dequantize(Quantized(values, scales))
                self.w[name] = exact.astype(np.float64)
        tensors = manifest.target.tensors | manifest.adapters.tensors
        self.total = pass_bytes(manifest.target)
        self.adapter = sum(t.nbytes for n, t in manifest.adapters.tensors.items()) // len(
            self.order
        )
        self.sizes = [
            sum(
                tensor.nbytes
                for name, tensor in tensors.items()
                if name.removesuffix("_bias") in [f"layers.{layer}.{part}" for part in half]
            )
            for layer in range(len(self.a.layers))
            for half in HALVES
        ]

    def norm(self, x, name):
        return x / np.sqrt(np.square(x).mean() + self.a.norm_epsilon) * self.w[name]

    def update(self, sublayer, x, position, cache):
        a, w, at = self.a, self.w, f"layers.{sublayer // 2}."
        if sublayer % 2:
            x = self.norm(x, at + "ffn_norm")
            gate = w[at + "gate"] @ x
            return w[at + "down"] @ (gate / (1 + np.exp(-gate)) * (w[at + "up"] @ x))
        x = self.norm(x, at + "attention_norm")
        q, k, v = ((w[at + p] @ x + w[f"{at}{p}_bias"]).reshape(-1, a.head_dim) for p in "qkv")
        turn = np.exp(1j * position * np.array(a.rotaries[0].frequencies))
        q, k = ((y[:, : len(turn)] + 1j * y[:, len(turn) :]) * turn for y in (q, k))
        cache.append((position, *(y.repeat(a.heads // a.kv_heads, axis=0) for y in (k, v))))
        window = a.layers[sublayer // 2].window or np.inf
        _, keys, values = zip(*(e for e in cache if e[0] > position - window), strict=True)
        weights = np.exp(a.attention_scale * (q * np.conj(keys)).real.sum(axis=2))
        return w[at + "o"] @ np.einsum("th,thd->hd", weights / weights.sum(axis=0), values).ravel()

    def estimate(self, sublayer, x):
        w, at = self.w, f"adapters.{sublayer}."
        return w[at + "out"] @ (w[at + "in"] @ self.norm(x, at + "norm")) + w[at + "bias"]

    def logits(self, skipped_at, adapts, carries=False):
        """Also counts the cache's entries. `skipped_at` takes a token's place in the answer."""
        caches, misses, rows = [[] for _ in self.sizes], {}, []
        for position, token in enumerate(TOKENS):
            x = self.w["embedding"][token]
            skipped = skipped_at(position - PROMPT) if position >= PROMPT else ()
            for sublayer, cache in enumerate(caches):
                guess = self.estimate(sublayer, x) if adapts and sublayer in self.order else 0
                if sublayer not in skipped:
                    update = self.update(sublayer, x, position, cache)
                    misses[sublayer] = update - guess
                elif carries:
                    update = guess + self.w[f"adapters.{sublayer}.carry"] * misses[sublayer]
                else:
                    update = guess
                x = x + update
            rows.append(self.w["head"] @ self.norm(x, "norm"))
        return np.array(rows), sum(map(len, caches))

    def nearest(self, order, saving, share, price):
        savings = np.cumsum([0, *(share * self.sizes[s] - price for s in order)])
        return list(order[: np.abs(savings - saving).argmin()])


@pytest.fixture(scope="module")
def rendering(adapted):
    return Rendering(adapted)


@pytest.fixture(scope="module", params=["native", "onnx"])
def model(request, adapted):
    with edgespec.load(adapted.folder, backend=request.param, threads=2) as model:
        yield model


def check(model, setting, rendering, expected, entries):
    full, all_entries = rendering.logits(lambda step: (), False)
    model.logits(TOKENS)
    full_bytes = model.scheduler.idle_sequence().cache.kv_bytes
    found = model.logits(TOKENS, setting, PROMPT)
    # Adapters take 8-bit inputs, which errs by about a hundredth of their estimates.
    assert rms(found - expected) < 0.03 * rms(expected - full)
    assert entries < all_entries
    assert model.scheduler.idle_sequence().cache.kv_bytes == full_bytes * entries // all_entries


@pytest.mark.parametrize(
    ("order", "adapters"), [("searched", True), ("searched", False), ("paper", True)]
)
def test_skipdecode_follows_its_rule(model, rendering, order, adapters):
    adapts = adapters and order == "searched"
    sublayers = rendering.order if order == "searched" else range(2, 10)
    mean = rendering.total * (1 - 1 / 1.4)

    def skipped_at(step):
        saving = mean * (2 / 3 + 2 / 3 * min((step + 0.5) / 30, 1))
        return rendering.nearest(sublayers, saving, 1, rendering.adapter * adapts)

    assert len(skipped_at(0)) < len(skipped_at(40))
    setting = SkipDecode(1.4, 30, order, adapters)
    check(model, setting, rendering, *rendering.logits(skipped_at, adapts))


@pytest.mark.parametrize(("period", "adapters"), [(2, True), (5, True), (3, False)])
def test_lora_drop_follows_its_rule(model, rendering, period, adapters):
    saving = rendering.total * (1 - 1 / 1.25)
    dropped = rendering.nearest(rendering.order, saving, 1 - 1 / period, rendering.adapter)
    expected = rendering.logits(
        lambda step: dropped * ((step + 1) % period > 0), adapters, adapters
    )
    check(model, LoRADrop(period, 1.25, adapters), rendering, *expected)


def test_a_carried_miss_is_large_enough_for_those_checks_to_see(rendering):
    def skipped_at(step):
        return rendering.order[:6] * (step % 2 == 0)

    full = rendering.logits(lambda step: (), False)[0]
    carried, bare = (rendering.logits(skipped_at, True, carries)[0] for carries in (True, False))
    assert rms(carried - bare) > 0.06 * rms(carried - full)
