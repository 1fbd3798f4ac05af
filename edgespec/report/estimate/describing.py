"""The tensors that `load` would run, from a manifest, a header or a configuration alone."""

from pathlib import Path

from edgespec.backends.choice import Hardware
from edgespec.bundle.kinds import Name, gguf_path, hub_id, kind_of
from edgespec.bundle.layout import is_delicate, is_optional, tensor_shapes
from edgespec.bundle.manifest import Precision, StoredModel
from edgespec.errors import UsageError
from edgespec.export.hf import hub
from edgespec.export.hf.architecture import decoder_settings, read_architecture
from edgespec.export.hf.settings import Settings, read_json
from edgespec.export.weight_file import place_in_order, widened_when_plain
from edgespec.finding import Finder, find_bundle
from edgespec.gguf.source import GgufFile
from edgespec.names import locate
from edgespec.progress import Progress
from edgespec.sources import Bundled, Source


def describe(given: Name, progress: Progress) -> list[StoredModel]:
    """The target, and the draft that was exported with it."""
    source: Source
    if path := gguf_path(name := locate(given, progress)):
        source = GgufFile(path)
    elif (kind := kind_of(name)) == "bundle":
        source = Bundled(find_bundle(name))
    elif kind != "checkpoint":
        raise UsageError(f"estimate knows only the native backend, which cannot run {name}")
    elif calibrated := Finder(Hardware(), progress).calibrated([name]):
        source = Bundled(calibrated)
    else:
        return [_as_rounded(name)]
    if not source.tensors:
        raise UsageError(f"estimate knows only the native backend, which cannot run {name}")
    return [each.tensors.description for each in (source, source.draft) if each and each.tensors]


def _as_rounded(name: Name) -> StoredModel:
    """With `--effort none`."""
    path = hub.config(name) if hub_id(name) else Path(name).expanduser() / "config.json"
    family, config = decoder_settings(Settings(read_json(path), str(path)))
    a, is_tied = read_architecture(family, config), config.flag("tie_word_embeddings", False)
    shapes = {
        tensor: shape
        for tensor, shape in tensor_shapes(a).items()
        if not is_optional(tensor) or (tensor == "head" and not is_tied)
    }
    wider = widened_when_plain(shapes)
    precisions: dict[str, Precision] = {
        tensor: "f16" if is_delicate(tensor) else wider.get(tensor, "int4")
        for tensor, shape in shapes.items()
        if len(shape) == 2
    }
    called, kv_bits = hub_id(name) or path.resolve().parent.name, ((16, 16),) * len(a.layers)
    return StoredModel(called, a, "", place_in_order(shapes, precisions), {}, kv_bits)
