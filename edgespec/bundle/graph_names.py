"""The kinds of ONNX graph in a bundle, and the names of their inputs and outputs."""

FUSED = "fused"  # GroupQueryAttention, which appends to the cache in place
PACKED = "packed"  # the same with an int8 cache, whose channels have calibrated scales
PLAIN = "plain"  # attention in basic operators; reads the cache and returns the new entries

TOKENS = "tokens"  # int64 [rows]
POSITIONS = "positions"  # int64 [rows]
LOGIT_ROWS = "logit_rows"  # int64 [outputs]
LOGITS = "logits"  # float32 [outputs, head rows]

# What a mask adds to the score of a hidden slot. It is finite in float16, which some providers use.
HIDDEN = -30000.0


def mask(window: int) -> str:
    """float32 [1, 1, rows, slots], for the layers with this window."""
    return f"mask_{window}" if window else "mask"


def cache_inputs(layer: int) -> tuple[str, str]:
    """[1, kv_heads, capacity, head_dim]: int8 in the packed graph, or else float32."""
    return f"past_key.{layer}", f"past_value.{layer}"


def cache_outputs(kind: str, layer: int) -> tuple[str, str]:
    prefix = "new" if kind == PLAIN else "present"
    return f"{prefix}_key.{layer}", f"{prefix}_value.{layer}"
