"""onnxruntime-genai as a peer: its own generator, plain and with its own speculation."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from edgespec.backends.onnx.providers import silence_telemetry
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.report.peers.cache import converted
from edgespec.report.peers.contract import Method, PeerAbsent, PeerSetup, Timing, wait_until_idle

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
        self.description = (
            f"onnxruntime-genai {self._genai.__version__} on ONNX Runtime {version('onnxruntime')}"
        )
        target = setup.checkpoint(setup.target)
        self._target = built_model(target, WEIGHTS[setup.precision], setup)
        self._drafts: dict[str, Path] = {}  # by weights
        if setup.draft is not None:
            draft = setup.checkpoint(setup.draft)
            if draft.architecture.vocabulary == target.architecture.vocabulary:
                for weights, _ in _DRAFTING:
                    self._drafts[weights] = built_model(draft, weights, setup)
            else:
                setup.notify(f"{self.name} takes no draft whose vocabulary differs in size")
        # By the draft's weights. A pair cannot share its target, so it is loaded when first used.
        self._models: dict[str | None, Any] = {None: self._load(None)}

    def candidates(self) -> list[Method]:
        lookups = [self._method("lookup", None, options) for options in _LOOKUPS]
        drafting = [self._method("draft model", *each) for each in _DRAFTING if self._drafts]
        return [self._method("plain", None, {}), *drafting, *lookups]

    def pass_seconds(self, rows: int, context_tokens: int) -> None:
        return None

    def close(self) -> None:
        self._models.clear()

    def _method(self, name: str, draft: str | None, options: Options) -> Method:
        settings = [WEIGHTS[self._setup.precision]]
        if options:
            settings.append(f"built-in speculation with an {draft} draft" if draft else "built-in")
            settings += [f"{key}={json.dumps(value)}" for key, value in options.items()]
        return Method(self.name, name, ", ".join(settings), partial(self._answer, draft, options))

    def _load(self, draft: str | None) -> Any:
        session: dict[str, Any] = {
            "intra_op_num_threads": self._setup.threads,
            "inter_op_num_threads": 1,
            "log_severity_level": 4,
        }
        model: dict[str, Any] = {
            "decoder": {"session_options": session},
            "eos_token_id": list(self._setup.stop_tokens),
        }
        if draft is not None:
            # Each model has a pool of its own, and the idle one would spin on the other's cores.
            session["session.force_spinning_stop"] = "1"
            folder = self._drafts[draft]
            decoder = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
            decoder["filename"] = os.path.relpath(folder / decoder["filename"], self._target)
            decoder["session_options"] |= session
            model["draft"] = decoder
        try:
            config = self._genai.Config(str(self._target))
            config.overlay(json.dumps({"model": model}))
            return self._genai.Model(config)
        except RuntimeError as error:
            raise PeerAbsent(f"it cannot load {self._target}: {error}") from error

    def _answer(
        self, draft: str | None, options: Options, prompt: Sequence[int], max_tokens: int
    ) -> Timing:
        room = self._setup.answer_room(prompt, max_tokens)
        if not self._models:
            raise EdgespecError(f"{self.name} was used after closing")
        if draft not in self._models:
            self._models[draft] = self._load(draft)
        parameters = self._genai.GeneratorParams(self._models[draft])
        parameters.set_search_options(do_sample=False, max_length=len(prompt) + room)
        if options:
            parameters.set_speculative_options(**options)
        generator = self._genai.Generator(self._models[draft], parameters)
        prompt_ids = np.asarray(prompt, np.int32)

        start = time.perf_counter()
        generator.append_tokens(prompt_ids)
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


def built_model(checkpoint: Checkpoint, weights: str, setup: PeerSetup) -> Path:
    """The folder of a model with `weights`, one of the values of WEIGHTS."""
    options = _OPTIONS[weights]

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
