"""Finds each of our tensors among those that a checkpoint stores."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from edgespec.bundle.architecture import Architecture, DeltaNet, Experts
from edgespec.bundle.layout import MTP, Shape, layer_shapes, tensor_shapes
from edgespec.errors import EdgespecError
from edgespec.export.hf.families import ATTENTION_BIASES, MTP_TENSORS, Family
from edgespec.export.hf.listing import adapter_refusal, quantised_refusal
from edgespec.export.hf.low_precision import Mxfp4, Stored, with_scales
from edgespec.export.hf.settings import Settings
from edgespec.export.hf.shards import ShardTensor, find_tensors
from edgespec.export.hf.views import Mapped, Order, Picked, Stacked, StoredRows, Transposed

# What torch.compile, distributed training and PEFT wrap a model or its layers in.
_WRAPPERS = re.compile(r"\b(_orig_mod|(_fsdp_wrapped_|_checkpoint_wrapped_)?module|base_model)\.")
_DECODER_PREFIX = re.compile(r"^(language_model\.|model\.)*")
OTHER_TOWERS = re.compile(
    r"(vision_tower|vision_embedder|visual|audio_tower|multi_modal_projector|embed_(vision|audio))\."
)
_UNUSED = re.compile(rf"{OTHER_TOWERS.pattern}|mtp\.|masked_embedding\.|.*rotary_emb\.inv_freq$")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_COMPARED_ROWS = 1024


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a stored tensor, which are one of ours."""

    stored: StoredRows
    first_row: int
    shape: Shape


class StoredTensors:
    """By their names within the decoder. It notes which have found a use."""

    def __init__(self, folder: Path, config: Settings) -> None:
        plain: dict[str, ShardTensor] = {}
        for name, tensor in find_tensors(folder).items():
            if ".lora_" in name or ".base_layer." in name:
                raise adapter_refusal(f"{tensor.path} holds {name:.120}, a part of")
            if name.endswith(".qweight"):
                raise quantised_refusal(f"{tensor.path} holds {name:.120}")
            first = plain.setdefault(_DECODER_PREFIX.sub("", _WRAPPERS.sub("", name)), tensor)
            if first is not tensor:
                raise EdgespecError(f"{tensor.path}: {first.name} and {name} are the same tensor")
        self.files = {tensor.path for tensor in plain.values()}
        self.tensors: dict[str, Stored] = with_scales(plain, config)
        self.used: set[str] = set()
        self._folder = folder

    def take(self, name: str, shape: Shape, width: int | None) -> StoredRows:
        """It must be stored in this shape, and is read in rows of this width, or as a vector."""
        if name not in self.tensors:
            shown = f"model.{name}" if name.startswith(("layers.", "embed", "norm")) else name
            raise EdgespecError(f"{self._folder}: the weights lack {shown}")
        self.used.add(name)
        return self.tensors[name].rows_of(shape, width)

    def refuse_unused(self) -> None:
        for name, tensor in self.tensors.items():
            if name not in self.used and not _UNUSED.match(name):
                entry = tensor if isinstance(tensor, ShardTensor) else tensor.values
                raise EdgespecError(f"{entry.path}: config.json gives no use for {entry.name}")


def with_mtp(architecture: Architecture, stored: StoredTensors, family: Family) -> Architecture:
    """A fine-tune keeps the setting and drops the tensors, so those decide."""
    if family.has_mtp and MTP + MTP_TENSORS["fuse"] in stored.tensors and architecture.attention:
        return replace(architecture, mtp=architecture.layers[max(architecture.attention)])
    return architecture


def find_parts(
    stored: StoredTensors, family: Family, config: Settings, a: Architecture
) -> dict[str, Part]:
    shapes, is_tied = tensor_shapes(a), config.flag("tie_word_embeddings")
    if is_tied and _EMBEDDING not in stored.tensors and _HEAD in stored.tensors:
        stored.tensors[_EMBEDDING] = stored.tensors.pop(_HEAD)
    ends = {"embedding": _EMBEDDING, **family.ends}
    ends |= {MTP + part: MTP + source for part, source in MTP_TENSORS.items()}
    if _HEAD in stored.tensors or not is_tied:
        ends["head"] = _HEAD
    parts = {
        name: Part(stored.take(source, shapes[name], _width(shapes[name])), 0, shapes[name])
        for name, source in ends.items()
        if name in shapes
    }
    sources = {**family.tensors, **(ATTENTION_BIASES if config.flag("attention_bias") else {})}
    if not config.flag("use_expert_bias", True):
        sources.pop("choice_bias", None)
    for index in range(len(a.layers)):
        found = _layer_parts(stored, sources, a, index, f"layers.{index}.")
        parts |= {f"layers.{index}.{part}": each for part, each in found.items()}
    if a.mtp:
        found = _layer_parts(stored, sources, a.of_mtp(), 0, f"{MTP}layers.0.")
        parts |= {MTP + part: each for part, each in found.items()}
    # As in transformers, a stored head that differs from the embedding outranks the setting.
    if is_tied and "head" in parts and _are_equal(parts["head"], parts["embedding"]):
        del parts["head"]
    changes = {name: family.change_of(name, config) for name in shapes if name in parts}
    return {
        name: replace(parts[name], stored=Mapped(parts[name].stored, change))
        if change
        else parts[name]
        for name, change in changes.items()
    }


def _width(shape: Shape) -> int | None:
    return shape[1] if len(shape) == 2 else None


def _layer_parts(
    stored: StoredTensors, sources: Mapping[str, str], a: Architecture, index: int, prefix: str
) -> dict[str, Part]:
    shapes, mixer, ffn = layer_shapes(a, index), a.mixers[index], a.ffns[index]
    if (
        index in a.attention
    ):  # layers that share a cache were published with keys that nothing reads
        stored.used.update(
            prefix + sources[part] for part in ("k", "v", "k_norm") if part in sources
        )
    else:
        sources = {**sources, "o": sources["recurrent_o"]}
    by_source: dict[str, list[str]] = {}
    for part in (part for part in shapes if part in sources):
        by_source.setdefault(prefix + sources[part], []).append(part)
    parts = {}
    for source, names in by_source.items():
        if isinstance(ffn, Experts) and "experts." in source:
            for part in names:
                rows = _experts(stored, source, part, shapes[part], ffn.count)
                parts[part] = Part(rows, 0, shapes[part])
            continue
        total = shape = (sum(shapes[part][0] for part in names), *shapes[names[0]][1:])
        if names == ["conv"]:
            taps = getattr(mixer, "taps", 1)
            shape = total[0] // taps, 1, taps
        rows, first = (
            stored.take(source, (1, *shape) if "shared_gate" in names else shape, _width(total)),
            0,
        )
        for part in names:
            if isinstance(mixer, DeltaNet):
                rows = in_our_order(mixer, part, rows)
            parts[part] = Part(rows, first, shapes[part])
            first += shapes[part][0]
    return parts


def _experts(stored: StoredTensors, source: str, part: str, shape: Shape, count: int) -> StoredRows:
    """`source` names one expert's tensor, with a * for its number, or gpt-oss's tensor of all."""
    rows, width = shape[0] // count, _width(shape)
    half, is_down = int("_up" in part), "_down" in part
    height = rows if is_down else 2 * rows
    place: Callable[[Order], Order]
    if "*" in source:
        fused = source.partition("*")[0] + ("down_proj" if is_down else "gate_up_proj")
        if fused not in stored.tensors:
            each = [source.replace("*", str(expert)) for expert in range(count)]
            return Stacked([stored.take(name, (rows, *shape[1:]), width) for name in each], rows)
        whole = stored.take(fused, (count, height, *shape[1:]), width)
        place = lambda row: row + (row // rows + half) * rows  # noqa: E731
    else:
        if width is None or isinstance(stored.tensors.get(source), Mxfp4):
            whole = stored.take(source, (count, height, *shape[1:]), width)
        else:
            inputs_first = stored.take(source, (count, width, height), height)
            whole = Stacked(
                [Transposed(inputs_first, e * width, width) for e in range(count)], height
            )
        place = lambda row: 2 * row + half  # noqa: E731
    return whole if is_down else Picked(whole, place)


def value_order(block: DeltaNet, part: str) -> Order | None:
    """For each of our rows, or columns of `o`, the checkpoint's. None if it is the same.

    A checkpoint has a key head's value heads side by side. Ours take turns, as in GGUF files,
    where rounded columns could not be moved.
    """
    heads = np.arange(block.value_heads).reshape(block.key_heads, -1).T.ravel()
    values = (heads[:, None] * block.value_dim + np.arange(block.value_dim)).ravel()
    channels = np.concatenate([np.arange(keys := block.channels - len(values)), keys + values])
    orders = {
        **dict.fromkeys(("delta_b", "delta_a", "delta_a_bias", "delta_rate"), heads),
        **dict.fromkeys(("delta_z", "o"), values),
        "delta_qkv": channels,
        "conv": (channels[:, None] * block.taps + np.arange(block.taps)).ravel(),
    }
    return orders.get(part) if block.value_heads > block.key_heads else None


def in_our_order(block: DeltaNet, part: str, rows: StoredRows) -> StoredRows:
    if (order := value_order(block, part)) is None:
        return rows
    return (
        Mapped(rows, partial(np.take, indices=order, axis=1))
        if part == "o"
        else Picked(rows, order.take)
    )


def _are_equal(first: Part, second: Part) -> bool:
    rows = first.shape[0]
    slabs = ((row, min(_COMPARED_ROWS, rows - row)) for row in range(0, rows, _COMPARED_ROWS))
    return all(np.array_equal(first.stored.read(*s), second.stored.read(*s)) for s in slabs)
