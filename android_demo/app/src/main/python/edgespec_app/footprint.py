"""Refuses a model that will not fit. Android ends a process that overdraws, with no error."""

from dataclasses import dataclass
from pathlib import Path

from edgespec.bundle.kinds import gguf_path
from edgespec.bundle.manifest import Manifest, StoredModel
from edgespec.bundle.reading import open_bundle
from edgespec.errors import EdgespecError
from edgespec.gguf.source import GgufFile

_LONGEST_CONTEXT = 4096
_WORKING_BYTES = 96 << 20  # activations, logits and the drafters' tables
_TOKENIZER_GROWTH = 16  # from JSON to Python objects
_JSON_BYTES_A_TOKEN = 48  # in SmolLM2's tokenizer.json, with its merges: 43


@dataclass(frozen=True)
class Footprint:
    name: str
    context: int
    needed: int  # an estimate in bytes, with the cache full


def of_folder(folder: Path) -> Footprint:
    if not (path := gguf_path(folder)):
        return of_bundle(open_bundle(folder).manifest)
    file = GgufFile(path)
    if not file.tensors:
        raise EdgespecError(f"{file.why_not_native}. The app has no llama.cpp, which may run it.")
    model = file.tensors.description
    tokenizer = _JSON_BYTES_A_TOKEN * model.architecture.vocabulary
    return _footprint([model], file.facts.file_bytes, tokenizer)


def of_bundle(manifest: Manifest) -> Footprint:
    models = [model for model in (manifest.target, manifest.draft) if model]
    weights = sum(tensor.nbytes for model in models for tensor in model.tensors.values())
    tokenizer = manifest.files.get(manifest.text.tokenizer)
    return _footprint(models, weights, tokenizer.size if tokenizer else 0)


def check_room(what: str, needed: int, free: int, resource: str = "memory") -> None:
    if needed > free:
        raise EdgespecError(
            f"{what} needs about {needed // 10**6:,} MB of {resource}, and the phone has "
            f"{max(free, 0) // 10**6:,} MB free. Free some, or use a smaller model."
        )


def _footprint(models: list[StoredModel], weight_bytes: int, tokenizer_bytes: int) -> Footprint:
    context = min(_LONGEST_CONTEXT, models[0].architecture.context)
    caches = sum(_cache_bytes(model, context) for model in models)
    needed = weight_bytes + caches + _TOKENIZER_GROWTH * tokenizer_bytes + _WORKING_BYTES
    return Footprint(models[0].source, context, needed)


def _cache_bytes(model: StoredModel, context: int) -> int:
    layers = [(a, model.kv_bits[index]) for index, a in model.architecture.cached.items()]
    return context * sum(a.kv_heads * a.head_dim * sum(bits) for a, bits in layers) // 8
