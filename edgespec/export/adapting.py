"""Merges a LoRA adapter into a bundle's or a GGUF file's weights, as `native` loads them.

A second rounding to 4 bits would lose much of a small update, so adapted matrices get 8.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

from edgespec.bundle import traffic
from edgespec.bundle.manifest import Tensor
from edgespec.bundle.reading import StoredRows, Tensors
from edgespec.errors import EdgespecError
from edgespec.export.hf.lora import Adapter
from edgespec.export.weight_file import encoding, round_to_nearest
from edgespec.gguf.source import GgufFile
from edgespec.quant.grid import as_floats
from edgespec.quant.search import Floats
from edgespec.sources import Bundled


def adapted(source: Bundled | GgufFile, adapter: Adapter) -> Bundled | GgufFile:
    assert source.tensors
    plain, model = source.tensors, source.tensors.description
    updates = adapter.updates(model.source, model.architecture, model.tensors)
    bases = {name: name if name in model.tensors else "embedding" for name in updates}
    tensors = model.tensors | {name: _wider(model.tensors[base]) for name, base in bases.items()}
    read_floats = _float_reader(source, plain)

    def merged(name: str, rows: slice) -> Floats:
        return updates[name].applied(rows.start, read_floats(bases[name], rows))

    encoded = encoding(tensors, merged, round_to_nearest)

    def read(name: str, rows: slice) -> StoredRows:
        return (encoded if name in updates else plain.read)(name, rows)

    source, model = copy.copy(source), replace(model, tensors=tensors)
    source.tensors = replace(plain, description=model, read=read)
    body_bytes = traffic.pass_bytes(model, 1) - source.facts.head_row_bytes
    source.facts = replace(source.facts, body_bytes=body_bytes, fingerprint=None)
    return source


def _wider(tensor: Tensor) -> Tensor:
    if tensor.format.lower() in ("f16", "f32", "bf16"):
        return Tensor("f16", tensor.shape, 0)
    return Tensor("int8", tensor.shape, 0, 0)


def _float_reader(source: Bundled | GgufFile, plain: Tensors) -> Callable[[str, slice], Floats]:
    if isinstance(source, GgufFile):
        try:
            from edgespec.gguf.convert.checkpoint import open_gguf_checkpoint
        except ImportError as error:
            raise EdgespecError(f"adapting a GGUF file needs the package {error.name}") from error
        return open_gguf_checkpoint(source.location).read

    return lambda name, rows: as_floats(
        plain.description.tensors[name].precision, plain.read(name, rows)
    )
