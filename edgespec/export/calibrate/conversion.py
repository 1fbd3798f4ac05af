"""What becomes of the matrices of a source that is already quantised, and what that loses."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from edgespec.backends.choice import Hardware
from edgespec.backends.contract import Logits
from edgespec.backends.top import log_softmax
from edgespec.bundle.layout import head_name, is_routed
from edgespec.bundle.manifest import Bundle, Precision
from edgespec.export.calibrate import float_model
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.runtime.sequence import CachedSequence
from edgespec.sources import Bundled

_MOST_BITS_FOR_INT4 = 5.0  # a weight, scales included
_HEAD_SLAB = 8192


def kept_precisions(source: Checkpoint, weights: Precision | None) -> dict[str, Precision]:
    """Q4_0, Q8_0 and experts in MXFP4 stay as they are. Other types get 8 bits.

    Rounding twice loses much. If int4 is asked for, only those keep 8 bits that the file's maker
    gave more than 5.
    """
    precisions: dict[str, Precision] = {}
    for name in source.tensor_names if weights != "f16" else ():
        if len(source.shape(name)) == 2 and (stored := source.quantized_as(name)):
            if stored[0] == "MXFP4" and is_routed(name):
                precisions[name] = "mxfp4"
            elif exact := source.read_exactly(name, slice(0, 1)):
                precisions[name] = exact.precision
            elif weights != "int4" or stored[1] > _MOST_BITS_FOR_INT4:
                precisions[name] = "int8"
    return precisions


def describe_conversion(
    source: Checkpoint, bundle: Bundle, sequences: Sequence[Sequence[int]]
) -> str:
    """Each kind of matrix's fate, and the bundle's divergence from the source's own values."""
    fates: Counter[str] = Counter()
    for name in (name for name in source.tensor_names if len(source.shape(name)) == 2):
        kind, became = (
            (source.quantized_as(name) or ["float"])[0],
            bundle.manifest.target.tensors[name],
        )
        exact = source.read_exactly(name, slice(0, 1)) and became.precision != "f16"
        exact = exact or became.precision == "mxfp4"
        fates[f"{kind} exactly" if exact else f"{kind} converted to {became.precision}"] += 1
    text = "matrices: " + ", ".join(f"{count} {fate}" for fate, count in fates.items())
    if all(fate.endswith("exactly") for fate in fates):
        return text
    kl, agreement = _divergence(source, bundle, sequences)
    return (
        f"{text}. Against the file's own values, over {sum(map(len, sequences))} tokens: "
        f"KL {kl:.4f}, the same top token {agreement:.1%} of the time"
    )


def float_logits(source: Checkpoint, sequences: Sequence[Sequence[int]]) -> Logits:
    """Of the source's own values, in float32: one sequence's rows after another's."""
    a, head = source.architecture, head_name(source.tensor_names)
    final = float_model.final_states(source, sequences)
    slabs = (slice(first, first + _HEAD_SLAB) for first in range(0, a.vocabulary, _HEAD_SLAB))
    wanted = np.hstack([final @ source.read(head, slab).T for slab in slabs])
    if a.logit_softcap:
        wanted = a.logit_softcap * np.tanh(wanted / a.logit_softcap)
    return np.asarray(wanted, np.float32)


def _divergence(
    source: Checkpoint, bundle: Bundle, sequences: Sequence[Sequence[int]]
) -> tuple[float, float]:
    wanted, found = float_logits(source, sequences), []
    with contextlib.closing(Hardware().open(Bundled(bundle), kv="f16")) as backend:
        sequence = CachedSequence(backend)
        for tokens in sequences:
            sequence.rewind([])
            found.append(sequence.append(tokens, len(tokens)))
    wanted, converted = log_softmax(wanted), log_softmax(np.concatenate(found))
    kl = np.einsum("tv,tv->", np.exp(wanted), wanted - converted) / len(wanted)
    return max(float(kl), 0), float(np.mean(wanted.argmax(axis=1) == converted.argmax(axis=1)))
