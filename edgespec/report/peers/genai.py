"""onnxruntime-genai as a peer: its own generator, plain and with its own speculation."""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from edgespec.backends.onnx.providers import silence_telemetry
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.report.peers.cache import converted
from edgespec.report.peers.contract import (
    Choice,
    Menu,
    PeerAbsent,
    PeerSetup,
    Timing,
    wait_until_idle,
)

Options = dict[str, int | bool]  # for GeneratorParams.set_speculative_options

# Each further row costs its kernels a good part of a pass, so short drafts can win.
_DRAFTING: tuple[tuple[str, Options], ...] = (
    ("int8", {"max_draft_tokens": 1}),
    ("int8", {"max_draft_tokens": 3}),
    ("int8", {"min_adaptive_k": 2}),
    ("int4", {"max_draft_tokens": 2}),
)
# An ngram_size of n matches the last n - 1 tokens.
_LOOKUPS: tuple[Options, ...] = (
    {"ngram_size": 2, "min_adaptive_k": 1, "ngram_chained_lookup": True},
    {"ngram_size": 3, "max_draft_tokens": 3, "ngram_chained_lookup": True},
    {"ngram_size": 4, "max_draft_tokens": 7, "ngram_chained_lookup": True},
    {"ngram_size": 3, "min_adaptive_k": 2, "ngram_chained_lookup": True},
)
_CHUNK_TOKENS = 2048  # of a plain prompt at a time, which bounds its logits' and scores' memory
# The builder has no 16-bit models for the CPU.
WEIGHTS = {"int4": "int4", "int8": "int8", "f16": "fp32"}
# Accuracy level 4 is int8 activations. The builder shares tied embeddings with the head unasked.
_OPTIONS = {
    "int4": ("accuracy_level=4", "block_size=32", "op_types_to_quantize=MatMul/Gather"),
    "int8": ("accuracy_level=4", "block_size=32"),
    "fp32": (),
}


class GenaiPeer:
    name = "onnxruntime-genai"

    def __init__(self, setup: PeerSetup) -> None:
        self._genai = _import_genai()
        self._setup = setup
        if not setup.stop_tokens:  # it would stop at the padding token instead
            raise PeerAbsent("it cannot generate without a stop token")
        self.description = self.build = (
            f"onnxruntime-genai {self._genai.__version__} on ONNX Runtime {version('onnxruntime')}"
        )
        self.remarks: list[str] = []
        self._target = setup.checkpoint(setup.target)
        self._draft = setup.checkpoint(setup.draft) if setup.draft else None
        vocabulary = self._target.architecture.vocabulary
        if self._draft and self._draft.architecture.vocabulary != vocabulary:
            self.remarks.append("It takes no draft whose vocabulary differs in size.")
            self._draft = None
        drafts = {f"{each[0]} draft, {_spelt(each[1])}": each for each in _DRAFTING if self._draft}
        lookups = {_spelt(options): (None, options) for options in _LOOKUPS}
        self._speculation: dict[str, tuple[str | None, Options]] = {**drafts, **lookups}
        weights = WEIGHTS[setup.precision]
        self._pruned = f"{weights}, prune_lm_head"  # logits for a prompt's last token alone
        self.menu = Menu([weights, self._pruned], [""], [*drafts], [*lookups], [self._pruned])
        # By whether it is pruned, and the draft's weights. A pair cannot share its target.
        self._models: dict[tuple[bool, str | None], Any] = {}

    def pass_seconds(self, rows: int, context_tokens: int) -> None:
        return None

    def unload(self) -> None:
        self._models.clear()

    def _load(self, pruned: bool, draft: str | None) -> Any:
        target = built_model(self._target, WEIGHTS[self._setup.precision], self._setup, pruned)
        session: dict[str, Any] = {
            "intra_op_num_threads": self._setup.threads,
            "inter_op_num_threads": 1,
            "log_severity_level": 4,
        }
        model: dict[str, Any] = {
            "decoder": {"session_options": session},
            "eos_token_id": list(self._setup.stop_tokens),
        }
        if self._draft and draft:
            # Each model has a pool of its own, and the idle one would spin on the other's cores.
            session["session.force_spinning_stop"] = "1"
            folder = built_model(self._draft, draft, self._setup)
            decoder = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
            decoder["filename"] = os.path.relpath(folder / decoder["filename"], target)
            decoder["session_options"] |= session
            model["draft"] = decoder
        try:
            config = self._genai.Config(str(target))
            config.overlay(json.dumps({"model": model}))
            return self._genai.Model(config)
        except RuntimeError as error:
            raise PeerAbsent(f"it cannot load {target}: {error}") from error

    def answer(
        self, choice: Choice, prompt: Sequence[int], max_tokens: int, stops: bool = True
    ) -> Timing:
        room = self._setup.answer_room(prompt, max_tokens)
        draft, options = self._speculation[choice.speculation] if choice.speculation else (None, {})
        if (key := (choice.weights == self._pruned, draft)) not in self._models:
            self._models[key] = self._load(*key)
            self.answer(choice, self._setup.warm_up_prompt(), 4)
        parameters, length = self._genai.GeneratorParams(self._models[key]), len(prompt) + room
        parameters.set_search_options(
            do_sample=False, max_length=length, min_length=0 if stops else length
        )
        if options:
            parameters.set_speculative_options(**options)
        generator = self._genai.Generator(self._models[key], parameters)
        count = 1 if options else math.ceil(len(prompt) / _CHUNK_TOKENS)
        chunks = np.array_split(np.asarray(prompt, np.int32), count)

        start = time.perf_counter()
        for chunk in chunks:
            generator.append_tokens(chunk)
        # The first token's logits are ready here. Asking for the token would run a whole round.
        prefilled = time.perf_counter()
        generator.generate_next_token()
        tokens = [int(generator.get_next_tokens()[0])]
        # A plain first step only reads the prompt's logits.
        free_steps = generator.get_speculative_stats()["standard_fallback_steps"] if options else 1
        while not generator.is_done():
            generator.generate_next_token()
            tokens.append(int(generator.get_next_tokens()[0]))
        end = time.perf_counter()

        steps = len(tokens)
        if options:
            # Its target_forward_passes counts some of the plain steps and not others.
            stats = generator.get_speculative_stats()
            steps = stats["target_verify_forward_passes"] + stats["standard_fallback_steps"]
        wait_until_idle()
        return Timing(tokens, prefilled - start, end - prefilled, steps - free_steps)


def _spelt(options: Options) -> str:
    return ", ".join(f"{key}={json.dumps(value)}" for key, value in options.items())


def _import_genai() -> Any:
    silence_telemetry()
    try:
        import onnxruntime_genai
    except ImportError as error:
        raise PeerAbsent(f"onnxruntime-genai is not installed ({error})") from error
    if not hasattr(onnxruntime_genai.GeneratorParams, "set_speculative_options"):
        raise PeerAbsent(
            f"onnxruntime-genai {onnxruntime_genai.__version__} has no speculation: upgrade it"
        )
    return onnxruntime_genai


def built_model(
    checkpoint: Checkpoint, weights: str, setup: PeerSetup, pruned: bool = False
) -> Path:
    """The folder of a model with `weights`, one of the values of WEIGHTS."""
    options = (*_OPTIONS[weights], *["prune_lm_head=true"] * pruned)

    def build(folder: Path) -> None:
        missing = [name for name in ("torch", "transformers") if find_spec(name) is None]
        if missing:
            raise PeerAbsent(f"its model builder needs {' and '.join(missing)} installed")
        setup.notify(f"onnxruntime-genai: converting {checkpoint.name} to {weights}")
        # A process of its own keeps torch's memory, threads and logs out of the benchmark.
        builder = subprocess.run(
            [
                *(sys.executable, "-m", "onnxruntime_genai.models.builder"),
                *("--input", checkpoint.folder.absolute(), "--output", folder),
                *("--precision", weights, "--execution_provider", "cpu"),
                *("--extra_options", "hf_token=false", *options),
            ],
            cwd=folder.parent,  # where it leaves its scratch files
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if builder.returncode != 0:
            last_line = builder.stderr.strip().rpartition("\n")[2]
            raise PeerAbsent(
                f"its model builder failed on {checkpoint.name} "
                f"with status {builder.returncode}: {last_line[-300:]}"
            )

    recipe = f"{version('onnxruntime-genai')} {options}"
    return converted(setup.cache, checkpoint, f"genai-{weights}", recipe, build)
