"""The memory that the native backend takes for a model, from its description alone."""

import math

from edgespec.bundle.architecture import Architecture, Attention, DeltaNet, Experts
from edgespec.bundle.layout import LAYER_EMBEDDING, MTP, TRIMMED_HEAD
from edgespec.bundle.manifest import StoredModel, Tensor

_PAGE = 64  # tokens
_ROWS_AN_EXPERT, _MOST_PROMPT_ROWS = 32, 512
_CHECKPOINT_SHARE, _LEAST_CHECKPOINT_BYTES = 0.25, 64 << 20  # of the weights
_OPEN_RECORDS = 64  # a tree, the path of the one before, and a convolution's reach
_PRECISE_PAGES = 3  # of a 4-bit cache: its first and its latest two
_FLOAT = 4


def loaded_tensors(model: StoredModel) -> dict[str, Tensor]:
    """`trim_head` copies the whole head's rows, and a table is read a row at a time."""
    return {
        name: tensor
        for name, tensor in model.tensors.items()
        if name not in (TRIMMED_HEAD, LAYER_EMBEDDING) and not name.startswith(MTP)
    }


def weight_bytes(model: StoredModel) -> int:
    """MXFP4's exponents are widened, from 17 bytes a block to 18."""
    tensors = loaded_tensors(model).values()
    return sum(t.nbytes * 18 // 17 if t.format == "MXFP4" else t.nbytes for t in tensors)


def prompt_rows(a: Architecture) -> int:
    """Enough to hide the weights' reading. More would keep other answers waiting."""
    sparsity = a.experts.count // a.experts.used if a.experts else 1
    return min(max(_ROWS_AN_EXPERT * sparsity, 64), _MOST_PROMPT_ROWS)


def checkpoint_bytes(model: StoredModel) -> int:
    """That a sequence may spend on checkpoints. 0 if it can rewind without them, or not at all."""
    if model.zipcache or not passing_bytes(model, 1):
        return 0
    return max(int(_CHECKPOINT_SHARE * weight_bytes(model)), _LEAST_CHECKPOINT_BYTES)


def lasting_bytes(model: StoredModel, tokens: int) -> int:
    """The pages that a sequence keeps for all its tokens."""
    pages, total = math.ceil(tokens / _PAGE), 0
    for layer, mixer in model.architecture.cached.items():
        for bits in () if mixer.window else model.kv_bits[layer]:
            total += pages * _page_bytes(mixer, bits)
            total += pages * _page_bytes(mixer, 8) * (model.zipcache and bits == 4)
    return total


def passing_bytes(model: StoredModel, tokens: int) -> int:
    """What it holds only of its latest tokens: windows, precise pages and recurrent states."""
    a, total = model.architecture, 0
    in_flight = prompt_rows(a) // _PAGE + 1
    for layer, mixer in a.cached.items():
        for bits in model.kv_bits[layer]:
            if mixer.window:
                pages = math.ceil(min(mixer.window, tokens) / _PAGE) + in_flight
                total += pages * _page_bytes(mixer, bits)
            total += (_PRECISE_PAGES + in_flight) * _page_bytes(mixer, 8) * (bits == 4)
    for each in a.mixers:
        if isinstance(each, DeltaNet):
            state = each.value_heads * each.key_dim * each.value_dim
            total += _FLOAT * (state + _OPEN_RECORDS * 2 * (each.channels + each.value_heads))
        elif not isinstance(each, Attention):
            total += _FLOAT * _OPEN_RECORDS * a.hidden
    return total


def scratch_bytes(a: Architecture, rows: int) -> int:
    """Of a pass: a few float copies of the widest step's rows, and their rounded forms."""
    mixers = [4 * m.heads * m.head_dim if isinstance(m, Attention) else 0 for m in a.mixers] + [
        2 * m.channels for m in a.mixers if isinstance(m, DeltaNet)
    ]
    ffns = [
        f.shared + f.used * (f.intermediate + 2 * a.hidden)
        if isinstance(f, Experts)
        else f.intermediate
        for f in a.ffns
    ]
    width = 6 * a.hidden + max(mixers) + max(ffns) + 3 * a.layer_embedding * len(a.layers)
    return 2 * _FLOAT * rows * width


def _page_bytes(mixer: Attention, bits: int) -> int:
    """Values lie in strips of 64 channels. Keys take no more."""
    scales = 0 if bits == 16 else 2
    return _PAGE * mixer.kv_heads * (scales + math.ceil(mixer.head_dim / 64) * 64 * bits // 8)
