"""The kinds of ONNX graph in a bundle, and the names of their inputs and outputs."""

import re

FUSED = "fused"  # GroupQueryAttention, which appends to the cache in place
PACKED = "packed"  # the same with an int8 cache, whose channels have calibrated scales
PLAIN = "plain"  # attention in basic operators; reads the cache and returns the new entries
HALF = "plain-f16"  # the same in float16, cache and all
DENSE = "dense-f16"  # that with no integer operators: the weights are expanded as it loads
CHAIN = "chain-f32"  # fused operators that read no shapes, and so can be captured. No trees
HALF_CHAIN = "chain-f16"
SCATTER = "scatter-f16"  # a chain in basic operators, which scatters new entries into the cache
FIXED = "fixed"  # plain graphs with no free sizes, for NPUs
HALVES = (HALF, DENSE, HALF_CHAIN, SCATTER)
CHAINS = (HALF_CHAIN, SCATTER, CHAIN)
FIXED_SPARE_SLOTS = 128  # of a fixed cache, for draft tokens when the context is nearly full

TOKENS = "tokens"  # int64 [rows]
POSITIONS = "positions"  # int64 [rows]
LOGIT_ROWS = "logit_rows"  # int64 [outputs]
LOGITS = "logits"  # float32 [outputs, head rows]
LAST_SLOT = "last_slot"  # chain: int32 [1], where the last row goes in the cache
SLOTS = "slots"  # chain: int32 [1], more than that. It is read on the host
SLOT_NUMBERS = "slot_numbers"  # scatter: float32 [capacity], counting from 0
TOP = "top"  # chain: float32 [outputs, 2 * SHORTLIST]: the highest probabilities, then their ids
SHORTLIST = 64
RUNS = "runs"  # gated: bool [sublayers]
ADAPTS = "adapts"  # gated, with adapters: bool [sublayers], whose estimates are wanted
CARRIED = "carried"  # float32 [adapters, rows, hidden]: the misses that skipping rows take over
MISSES = "misses"  # the same shape: each update less its estimate, where both ran

# What a mask adds to the score of a hidden slot. It is finite in float16, which some providers use.
HIDDEN = -30000.0


def crop(kind: str) -> str:
    """A chain graph's helper, which cuts a part out of a tensor and pads it, on the device."""
    return "crop-f16" if kind in HALVES else "crop-f32"


def rope_tables(rotary: int) -> tuple[str, str]:
    """Chain: [capacity, pairs], for that one of the architecture's rotaries."""
    return f"cosines.{rotary}", f"sines.{rotary}"


def gated(kind: str) -> str:
    """The fused or packed graph, with each sublayer in a branch."""
    return f"{kind}-gated"


def fixed(rows: int, capacity: int) -> str:
    return f"{FIXED}-{rows}x{capacity}"


def fixed_shape(kind: str) -> tuple[int, int] | None:
    """The rows and capacity that a kind names, if it is a fixed one."""
    found = re.fullmatch(rf"{FIXED}-([1-9]\d{{0,3}})x([1-9]\d{{0,7}})", kind, re.ASCII)
    return (int(found[1]), int(found[2])) if found else None


def fixed_sizes(rows: int, capacity: int) -> dict[str, int]:
    """The plain graph's named sizes."""
    return {"rows": rows, "outputs": rows, "capacity": capacity, "slots": capacity + rows}


def layer_mask(layer: int) -> str:
    """In a gated graph, each layer has slots of its own."""
    return f"mask.{layer}"


def slot_positions(layer: int | None = None) -> str:
    """int64 [slots], in packed graphs of models with key biases. A gated one has one a layer."""
    return "slot_positions" if layer is None else f"slot_positions.{layer}"


def mask(window: int) -> str:
    """float32 [1, 1, rows, slots], for the layers with this window."""
    return f"mask_{window}" if window else "mask"


def cache_inputs(layer: int) -> tuple[str, str]:
    """[1, kv_heads, capacity, head_dim]: int8 in the packed graph, or else its floats."""
    return f"past_key.{layer}", f"past_value.{layer}"


def cache_outputs(kind: str, layer: int) -> tuple[str, str]:
    prefix = "new" if kind == PLAIN else "present"
    return f"{prefix}_key.{layer}", f"{prefix}_value.{layer}"
