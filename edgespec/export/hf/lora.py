"""Reads a LoRA adapter as PEFT saves it, and checks that it fits a model."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from edgespec.bundle.architecture import Architecture, DeltaNet
from edgespec.bundle.kinds import Name
from edgespec.bundle.layout import Shape, part_of, tensor_shapes
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.hf.families import matrix_modules
from edgespec.export.hf.parts import OTHER_TOWERS, in_our_order, value_order
from edgespec.export.hf.settings import Settings, read_json
from edgespec.export.hf.shards import ShardTensor, read_header
from edgespec.export.hf.views import StoredRows
from edgespec.integrity import file_digest
from edgespec.quant.search import Floats

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PARTS = matrix_modules()
_ENDS = {"embed_tokens": "embedding", "lm_head": "head"}
_ENDS["per_layer_model_projection"] = "layer_projection"
_KEY = re.compile(
    r"(?P<module>.+?)\.(?:lora_(?P<kind>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(?:\.default)?(?:\.weight)?|(?:base_layer\.|modules_to_save\.(?:default\.)?)?weight)"
)
# These change what an adapter computes. Any that add tensors are refused by those.
_UNSUPPORTED = (
    *("fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "use_qalora"),
    *("arrow_config", "target_parameters", "use_bdlora"),
)
_CHANGES_ITS_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")

_log = logging.getLogger("edgespec")


@dataclass(frozen=True)
class Update:
    """Of one matrix: `out @ inward` is added to it, or to what replaces it."""

    out: Floats | None = None
    inward: Floats | None = None
    lengths: Floats | None = None  # of the rows afterwards: DoRA
    replacement: StoredRows | None = None

    def applied(self, first_row: int, weights: Floats) -> Floats:
        rows = slice(first_row, first_row + len(weights))
        if self.replacement:
            weights = self.replacement.read(first_row, len(weights))
        if self.out is not None and self.inward is not None:
            weights = weights + self.out[rows] @ self.inward
        if self.lengths is not None:
            scales = self.lengths[rows] / np.linalg.norm(weights, axis=1).clip(1e-30)
            weights = weights * scales[:, None]
        return weights


def by_our_names(
    module: str, update: Update, a: Architecture, shapes: Mapping[str, Shape]
) -> dict[str, Update]:
    """`module` is transformers' name of a matrix, which may hold several of ours."""
    updates, first = {}, 0
    for name in our_names(module):
        rows = slice(first, first := first + shapes[name][0])
        out, lengths = (None if x is None else x[rows] for x in (update.out, update.lengths))
        updates[name] = replace(update, out=out, lengths=lengths)
        if name.startswith("layers.") and isinstance(
            mixer := a.mixers[int(name.split(".")[1])], DeltaNet
        ):
            updates[name] = _in_our_order(updates[name], mixer, part_of(name))
    return updates


def _in_our_order(update: Update, block: DeltaNet, part: str) -> Update:
    if (order := value_order(block, part)) is None:
        return update
    if update.replacement:
        update = replace(update, replacement=in_our_order(block, part, update.replacement))
    if part == "o":
        return replace(update, inward=None if update.inward is None else update.inward[:, order])
    out, lengths = (None if x is None else x[order] for x in (update.out, update.lengths))
    return replace(update, out=out, lengths=lengths)


class Adapter:
    def __init__(self, folder: Name) -> None:
        self.folder = Path(folder).expanduser()
        if not self.folder.is_dir():
            raise UsageError(f"{folder} is not a folder; lora takes the one that PEFT saved")
        if not (self.folder / _WEIGHTS).exists() and (self.folder / "adapter_model.bin").exists():
            raise EdgespecError(f"{folder} holds a pickled adapter: save it again as safetensors")
        self._config = config = Settings(read_json(self.files[0]), str(self.files[0]))
        config.choice("peft_type", ("LORA",))
        for setting in filter(config.values.get, _UNSUPPORTED):
            raise config.refusal(setting, "edgespec does not implement that")
        if _CHANGES_ITS_BASE.match(str(config.values.get("init_lora_weights")).lower()):
            raise config.refusal("init_lora_weights", "have PEFT convert it to a plain LoRA")
        self._modules: defaultdict[str, dict[str, ShardTensor]] = defaultdict(dict)
        for name, tensor in read_header(self.files[1]).items():
            if OTHER_TOWERS.search(name):
                continue
            key = _KEY.fullmatch(name)
            names = our_names(key["module"]) if key else []
            if not key or not names or (len(names) > 1 and not key["kind"]):
                raise EdgespecError(f"{self.files[1]} holds {name:.120}, which edgespec cannot use")
            self._modules[key["module"]][key["kind"] or "whole"] = tensor
        if not self._modules:
            raise EdgespecError(f"{self.files[1]} adapts nothing of a language model")

    @property
    def files(self) -> tuple[Path, Path]:
        return self.folder / _CONFIG, self.folder / _WEIGHTS

    @cached_property
    def digest(self) -> str:
        return "".join(map(file_digest, self.files))

    def updates(
        self, model: str, architecture: Architecture, stored: Collection[str]
    ) -> dict[str, Update]:
        """By our names. One for a `head` that is not `stored` unties it from the embedding."""
        shapes, updates = tensor_shapes(architecture), dict[str, Update]()
        for module, tensors in self._modules.items():
            names = our_names(module)
            if not shapes.keys() >= set(names):
                raise self._foreign(model, f"it adapts {module:.120}, which that lacks")
            shape = sum(shapes[name][0] for name in names), shapes[names[0]][1]
            updates |= by_our_names(
                module, self._update(module, tensors, shape, model), architecture, shapes
            )
        parts = set(map(part_of, updates))
        kinds = {
            type(architecture.mixers[int(n.split(".")[1])])
            for n in updates
            if n.startswith("layers.")
        }
        alike = [i for i, mixer in enumerate(architecture.mixers) if type(mixer) in kinds]
        layers = sum(any(f"layers.{i}.{part}" in shapes for part in parts) for i in alike)
        self._check_base(model, layers, updates)
        if "embedding" in updates and "head" not in stored:
            is_tied = self._config.values.get("ensure_weight_tying")
            updates.setdefault("head", updates["embedding"] if is_tied else Update())
        return updates

    def _update(
        self, module: str, tensors: Mapping[str, ShardTensor], shape: Shape, model: str
    ) -> Update:
        def checked(kind: str, *wanted: int) -> ShardTensor:
            if not (tensor := tensors.get(kind)):
                raise EdgespecError(f"{self.files[1]} lacks lora_{kind} of {module:.120}")
            if tensor.shape != wanted or 0 in wanted:
                found = f"{tensor.name:.120} has shape {list(tensor.shape)}, not {list(wanted)}"
                raise self._foreign(model, found)
            tensor.check(wanted)
            return tensor

        def read(kind: str, *wanted: int) -> Floats:
            return checked(kind, *wanted).read(0, wanted[0])

        update = Update(replacement=checked("whole", *shape) if "whole" in tensors else None)
        if tensors.keys() == {"whole"}:
            return update
        rank = self._setting("rank_pattern", "r", module)
        rank = Settings({"r": rank}, self._config.where).integer("r")
        alpha = self._setting("alpha_pattern", "lora_alpha", module)
        scale = Settings({"lora_alpha": alpha}, self._config.where).number("lora_alpha")
        scale /= math.sqrt(rank) if self._config.flag("use_rslora") else rank
        is_dora = self._config.flag("use_dora")
        if our_names(module) == ["embedding"]:  # whose factors PEFT stores transposed
            if is_dora:
                raise self._config.refusal("use_dora", "edgespec lacks that for an embedding")
            out, inward = (
                read("embedding_A", rank, shape[0]).T,
                read("embedding_B", shape[1], rank).T,
            )
        else:
            out, inward = read("B", shape[0], rank), read("A", rank, shape[1])
        lengths = read("magnitude_vector", shape[0]) if is_dora else None
        return replace(update, out=out * np.float32(scale), inward=inward, lengths=lengths)

    def _setting(self, patterns: str, usual: str, module: str) -> object:
        """As in PEFT, a pattern matches the end of a module's name."""
        name = module.removeprefix("base_model.model.")
        try:
            for pattern, value in self._config.section(patterns).values.items():
                if re.match(rf"(.*\.)?({pattern})$", name):
                    return value
        except re.error as error:
            raise self._config.refusal(patterns, str(error)) from None
        return self._config.values.get(usual, 8)

    def _check_base(self, model: str, layers: int, updates: Collection[str]) -> None:
        values = self._config.values
        adapted = {int(name.split(".")[1]) for name in updates if name.startswith("layers.")}
        targets = values.get("target_modules")
        is_general = isinstance(targets, list) and not re.search(r"\d", str(targets))
        is_general &= values.get("layers_to_transform") is None and not values.get(
            "exclude_modules"
        )
        if adapted and is_general and len(adapted) != layers:
            raise self._foreign(model, f"it has {len(adapted)} layers, and that has {layers}")
        base = str(values.get("base_model_name_or_path") or model)
        one, other = (re.sub(r"\W|_", "", Path(name).name.lower()) for name in (base, model))
        if one not in other and other not in one:
            _log.warning("%s was trained on %.200s, which may not be %s", self.folder, base, model)

    def _foreign(self, model: str, evidence: str) -> EdgespecError:
        base = self._config.values.get("base_model_name_or_path")
        named = f", {base!s:.200}," if base else ""
        return EdgespecError(
            f"{self.folder} is an adapter for another model{named} than {model}: {evidence}"
        )


def our_names(module: str) -> list[str]:
    if layer := re.search(r"(?:^|\.)layers\.(\d{1,6})\.(.+)", module):
        return [f"layers.{int(layer[1])}.{part}" for part in _PARTS.get(layer[2], ())]
    return [name for end, name in _ENDS.items() if module.rpartition(".")[2] == end]
