"""Reads an EAGLE-3 head, as the authors' code, SpecForge and vLLM's speculators save it."""

import dataclasses
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec.bundle.architecture import Architecture
from edgespec.bundle.kinds import Name, hub_id
from edgespec.bundle.layout import tensor_shapes
from edgespec.bundle.manifest import Precision
from edgespec.bundle.reading import Tensors
from edgespec.errors import EdgespecError
from edgespec.export.hf import hub
from edgespec.export.hf.architecture import decoder_settings, read_architecture
from edgespec.export.hf.families import FAMILIES
from edgespec.export.hf.listing import check_weight_files
from edgespec.export.hf.settings import Settings
from edgespec.export.hf.shards import ShardTensor, find_tensors
from edgespec.export.weight_file import rounded_as_read
from edgespec.sources import EagleHead, Facts, Source

_LAYER_PREFIX = re.compile(r"^(model\.)?(midlayer\.|layers\.0\.)?")
_TAPS, _EMBEDDING = "eagle_aux_hidden_state_layer_ids", "embed_tokens.weight"
_SOURCES = {f"layers.0.{part}": name for part, name in FAMILIES["llama"].tensors.items()}
# To the native backend, the head's rows are a tied embedding that is never looked up.
_SOURCES |= {"fuse": "fc.weight", "norm": "norm.weight", "embedding": "lm_head.weight"}
_UNSUPPORTED = ("fc_norm", "norm_output", "attention_bias", "parallel_drafting")


def read_eagle(source: Name, config: Settings, target: Source) -> EagleHead:
    """Its weights are rounded to nearest as they are loaded."""
    assert target.tensors
    theirs, layer = target.tensors.description.architecture, _layer(config)
    rows, taps = config.integer("draft_vocab_size"), _taps(config, len(theirs.layers))
    width = config.integer("target_hidden_size", layer.hidden)
    for what, wanted, found in [
        ("a hidden size of", width, theirs.hidden),
        ("a vocabulary of", layer.vocabulary, theirs.vocabulary),
        ("at least this many layers:", max(max(taps) + 1, len(theirs.layers)), len(theirs.layers)),
    ]:
        if wanted != found:
            raise EdgespecError(
                f"{source} is a head for a model with {what} {wanted}, "
                f"but {target.facts.source} has {found}"
            )
    if min(taps) < 0 or rows > layer.vocabulary:
        raise EdgespecError(f"{config.where}: its layers or its draft_vocab_size are out of range")

    folder = hub.download(source, is_head=True) if hub_id(source) else Path(source).expanduser()
    check_weight_files([path.name for path in folder.iterdir()], folder)
    stored = {_LAYER_PREFIX.sub("", name): each for name, each in find_tensors(folder).items()}
    stored.pop("t2d", None)  # d2t says the same

    def take(name: str, *shape: int) -> ShardTensor:
        if name not in stored:
            raise EdgespecError(f"{folder}: the weights lack {name}")
        stored[name].check(shape)
        return stored.pop(name)

    def vector(name: str, size: int) -> NDArray[np.float32]:
        return take(name, size).read(0, size)

    # Positions only count from the head's first row, so its own limit does not bind.
    layer = dataclasses.replace(layer, vocabulary=rows, context=theirs.context)
    fused, hidden = len(taps) * width, layer.hidden
    shapes = {"fuse": (hidden, fused)} | {
        n: s for n, s in tensor_shapes(layer).items() if n in _SOURCES
    }
    shapes |= {name: (shapes[name][0], 2 * hidden) for name in map("layers.0.{}".format, "qkv")}
    parts = {name: take(_SOURCES[name], *shape) for name, shape in shapes.items()}
    tensors = _rounded(hub_id(source) or folder.resolve().name, layer, parts)
    # A head as wide as its target was trained on the target's embedding, and may hold a copy.
    own = None if hidden == width else take(_EMBEDDING, theirs.vocabulary, hidden)
    stored.pop(_EMBEDDING, None)
    head = EagleHead(
        location=folder,
        facts=Facts.of(tensors.description, sum(part.nbytes for part in parts.values())),
        tensors=tensors,
        codec=target.codec,
        taps=taps,
        tokens=_tokens(stored.pop("d2t", None), rows, theirs.vocabulary, folder),
        embedding=own.read(0, theirs.vocabulary).astype(np.float16) if own else None,
        token_norm=parts["layers.0.attention_norm"].read(0, hidden),
        state_norm=vector("hidden_norm.weight", hidden),
        fusing_norm=vector("input_norm.weight", fused) if config.flag("norm_before_fc") else None,
        adds_to_normalised=config.flag("norm_before_residual"),
    )
    for entry in stored.values():
        raise EdgespecError(f"{entry.path}: config.json gives no use for {entry.name}")
    return head


def _layer(config: Settings) -> Architecture:
    layer = (
        config.section("transformer_layer_config")
        if config.has("transformer_layer_config")
        else config
    )
    for settings in (config, layer):
        if key := next((key for key in _UNSUPPORTED if settings.values.get(key)), None):
            raise settings.refusal(key, "edgespec runs no head with this setting")
    if layer.integer("num_hidden_layers", 1) != 1:
        raise layer.refusal("num_hidden_layers", "an EAGLE-3 head has one")
    as_llama = {**layer.values, "model_type": "llama", "num_hidden_layers": 1}
    return read_architecture(*decoder_settings(Settings(as_llama, layer.where)))


def _taps(config: Settings, layers: int) -> tuple[int, ...]:
    """SpecForge's list counts layers by their outputs, and vLLM's by their inputs."""
    for settings, shift in ((config.section("eagle_config"), 0), (config, 1)):
        if settings.has(_TAPS):
            if any(type(layer) is not int for layer in settings.items(_TAPS, 3)):
                raise settings.refusal(_TAPS, "it must hold whole numbers")
            return tuple(layer - shift for layer in settings.values[_TAPS])
    return 1, layers // 2 - 1, layers - 4


def _tokens(offsets: ShardTensor | None, rows: int, vocabulary: int, folder: Path) -> list[int]:
    tokens = np.arange(rows) + (offsets.read_integers(rows) if offsets else 0)
    if not offsets and rows < vocabulary:
        raise EdgespecError(f"{folder}: the weights lack d2t")
    if tokens.min() < 0 or tokens.max() >= vocabulary or len(np.unique(tokens)) < rows:
        raise EdgespecError(f"{folder}: d2t does not lead to distinct tokens of the target")
    return list(map(int, tokens))


def _rounded(name: str, layer: Architecture, parts: dict[str, ShardTensor]) -> Tensors:
    matrices: dict[str, Precision] = {
        n: "int4" for n, part in parts.items() if len(part.shape) == 2
    }
    matrices["fuse"] = "int8"  # a few channels of the target's states are far larger than the rest

    def read(name: str, rows: slice) -> NDArray[np.float32]:
        return parts[name].read(rows.start, rows.stop - rows.start)

    return rounded_as_read(
        name, layer, {n: part.shape for n, part in parts.items()}, matrices, read
    )
