"""Refuses a model that will not fit. Android ends a process that overdraws, with no error."""

from edgespec.bundle.manifest import Manifest, StoredModel
from edgespec.errors import EdgespecError

_LONGEST_CONTEXT = 4096
_WORKING_BYTES = 96 << 20  # activations, logits and the drafters' tables
_TOKENIZER_GROWTH = 16  # from JSON to Python objects


def context_of(manifest: Manifest) -> int:
    return min(_LONGEST_CONTEXT, manifest.target.architecture.context)


def needed_bytes(manifest: Manifest) -> int:
    """An estimate, with the cache full."""
    models = [model for model in (manifest.target, manifest.draft) if model]
    tokenizer = manifest.files.get(manifest.text.tokenizer)
    return (
        sum(_model_bytes(model, context_of(manifest)) for model in models)
        + _TOKENIZER_GROWTH * (tokenizer.size if tokenizer else 0)
        + _WORKING_BYTES
    )


def check_room(what: str, needed: int, free: int, resource: str = "memory") -> None:
    if needed > free:
        raise EdgespecError(
            f"{what} needs about {needed // 10**6:,} MB of {resource}, and the phone has "
            f"{max(free, 0) // 10**6:,} MB free. Free some, or use a smaller model."
        )


def _model_bytes(model: StoredModel, context: int) -> int:
    layers = [(a, model.kv_bits[index]) for index, a in model.architecture.cached.items()]
    cache = context * sum(a.kv_heads * a.head_dim * sum(bits) for a, bits in layers) // 8
    return cache + sum(tensor.nbytes for tensor in model.tensors.values())
