"""The named precisions of the KV cache."""

import dataclasses

from edgespec.bundle.manifest import StoredModel

_BITS = {"auto": 4, "f16": 16, "int8": 8, "int4": 4, "zipcache": 4}
KV_MODES = tuple(_BITS)


def with_cache(model: StoredModel, mode: str) -> StoredModel:
    """Where export measured no layer's sensitivity, `auto` is 4 bits throughout."""
    uniform = ((_BITS[mode], _BITS[mode]),) * len(model.kv_bits)
    bits = (model.auto_kv_bits or uniform) if mode == "auto" else uniform
    return dataclasses.replace(model, kv_bits=bits, zipcache=mode == "zipcache")
