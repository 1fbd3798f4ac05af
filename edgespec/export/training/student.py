"""A checkpoint as transformers runs it, frozen, with low-rank adapters on its layers."""

from functools import partial
from typing import Any

import torch
import transformers

from edgespec.bundle.layout import tensor_shapes
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.export.hf.lora import Update, by_our_names, our_names
from edgespec.export.hf.parts import OTHER_TOWERS
from edgespec.export.training.loop import training_device


class Student:
    def __init__(self, checkpoint: Checkpoint, rank: int) -> None:
        transformers.utils.logging.disable_progress_bar()
        self._checkpoint = checkpoint
        self.device = training_device()
        self._module = _load(checkpoint).requires_grad_(False).to(self.device)
        self.parameters: dict[str, torch.Tensor] = {}
        random = torch.Generator().manual_seed(0)
        for name, matrix in self._module.named_modules():
            if isinstance(matrix, torch.nn.Linear) and _is_adapted(name):
                rows, columns = matrix.weight.shape
                inward = torch.randn(rank, columns, generator=random) * columns**-0.5
                pair = [each.to(self.device) for each in (torch.zeros(rows, rank), inward)]
                for part, tensor in zip(("out", "inward"), pair, strict=True):
                    self.parameters[f"{name}.weight {part}"] = tensor.requires_grad_()
                matrix.register_forward_hook(partial(_adapt, *pair))

    def logits(self, tokens: list[int], outputs: int) -> torch.Tensor:
        """[outputs, vocabulary], for the last tokens."""
        ids = torch.tensor([tokens], device=self.device)
        return self._module(ids, logits_to_keep=outputs, use_cache=False).logits[0]

    def as_checkpoint(self) -> Checkpoint:
        arrays = {name: value.detach().cpu().numpy() for name, value in self.parameters.items()}
        a = self._checkpoint.architecture
        shapes, updates = tensor_shapes(a), dict[str, Update]()
        for name in {name.partition(" ")[0] for name in arrays}:
            update = Update(arrays[f"{name} out"], arrays[f"{name} inward"])
            updates |= by_our_names(name.removesuffix(".weight"), update, a, shapes)
        return self._checkpoint.updated(updates)


def _is_adapted(module: str) -> bool:
    return ".layers." in module and bool(our_names(module)) and not OTHER_TOWERS.search(module)


def _adapt(out: torch.Tensor, inward: torch.Tensor, _: Any, inputs: Any, output: Any) -> Any:
    return output + inputs[0] @ inward.T @ out.T


def _load(checkpoint: Checkpoint) -> Any:
    refusal = f"transformers cannot train {checkpoint.name}"
    try:
        module, report = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise EdgespecError(f"{refusal}: {error!s:.300}") from error
    if missing := report["missing_keys"]:  # it would fill them with random numbers
        raise EdgespecError(f"{refusal}: it does not find {min(missing)}")
    return module
