"""A GGUF file's rotary settings, as fixed frequencies."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Rotary, Yarn
from edgespec.bundle.rope import yarn_frequencies, yarn_magnitude
from edgespec.gguf.settings import Keys

STILL = 1e30  # the divisor of a pair that does not turn


def read_rotary(
    keys: Keys, head_dim: int, divisors: NDArray[np.float32] | None, slides: bool
) -> Rotary:
    """Of the layers that see everything, or of those with a window."""
    kind, header = keys.kind, keys.header
    scaling = header.get(f"{kind}.rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear", "longrope", "yarn"):
        raise keys.lacking(f"the rotary scaling {scaling!r:.40}")
    factor = 1.0 if scaling == "none" else keys.real("rope.scaling.factor", 0.0)
    factor = factor or keys.real("rope.scale_linear", 0.0) or 1.0
    base, scale = keys.real("rope.freq_base", 1e4), keys.real("rope.scaling.attn_factor", 1.0)
    width_key = "rope.dimension_count"
    if slides and kind.startswith(("gemma3", "gemma4")):
        base, factor, divisors = keys.real("rope.freq_base_swa", 1e4), 1.0, None
        width_key += "_swa" * kind.startswith("gemma4")
    elif slides and kind in ("gemma2", "gpt-oss"):
        base = keys.real("rope.freq_base_swa", 0.0) or base
    pairs = keys.whole(width_key, head_dim, head_dim) // 2
    slowing: Any = 1.0 if divisors is None else divisors
    if base <= 1 or factor <= 0 or np.shape(slowing) not in ((), (pairs,)) or np.min(slowing) <= 0:
        raise header.damage("its rotary settings are out of range")
    yarn, frequencies = None, base ** -(np.arange(pairs) / max(pairs, 1)) / factor
    if scaling == "yarn":
        yarn = _yarn(keys, base, factor)
        frequencies = yarn_frequencies(yarn, pairs)
        weight = abs(keys.real("rope.scaling.yarn_log_multiplier", 0.0))
        scale *= yarn_magnitude(factor) / yarn_magnitude(factor, weight)
        # The converter writes the checkpoint's own factor, which llama.cpp then ignores.
        scale = keys.real("rope.scaling.yarn_attn_factor", scale)
    frequencies = np.where(slowing < STILL / 2, frequencies / slowing, 0)
    return Rotary(tuple(frequencies.clip(max=1e38).astype(np.float32).tolist()), scale, yarn)


def _yarn(keys: Keys, base: float, factor: float) -> Yarn:
    return Yarn(
        base,
        factor,
        keys.whole("rope.scaling.original_context_length", keys.whole("context_length")),
        keys.positive("rope.scaling.yarn_beta_fast", 32.0),
        keys.positive("rope.scaling.yarn_beta_slow", 1.0),
        keys.flag("rope.scaling.yarn_truncate", keys.kind != "gpt-oss"),
    )
