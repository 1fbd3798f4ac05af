"""OpenVINO GenAI as a peer: its own pipeline, plain and with its own speculation."""

import os
import sys
import time
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.report.peers.cache import converted
from edgespec.report.peers.contract import (
    ISA_LIMITS,
    Choice,
    Menu,
    PeerAbsent,
    PeerSetup,
    Timing,
    wait_until_idle,
)
from edgespec.report.peers.optimum_cli import optimum_cli

Options = dict[str, str | int | float]

_EXPORTS = {  # by precision
    # Groups are smaller only in a matrix whose rows 128 does not divide.
    "int4": "--weight-format int4 --sym --group-size 128 --ratio 1 --group-size-fallback adjust",
    "int8": "--weight-format int8 --sym",
    "f16": "--weight-format fp16",
}
# Activations are rounded to int8 only under f32. Left alone, it takes bf16 where the CPU has it.
_ARITHMETIC: tuple[Options, ...] = (
    {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128},
    {},
)
_CHUNK = "max_num_batched_tokens"  # the scheduler's, where the others are the device's
_UNPAGED: Options = {"ATTENTION_BACKEND": "SDPA"}
_ATTENTION: tuple[Options, ...] = (
    {"KV_CACHE_PRECISION": "u8"},
    {"KV_CACHE_PRECISION": "u8", _CHUNK: 512},
    {"KV_CACHE_PRECISION": "f16"},
    _UNPAGED,
)
_DRAFTING: tuple[tuple[str, Options], ...] = (
    ("int8", {"num_assistant_tokens": 3}),
    ("int4", {"num_assistant_tokens": 2}),
    ("int8", {"assistant_confidence_threshold": 0.5}),
)
_LOOKUPS: tuple[Options, ...] = (
    {"num_assistant_tokens": 2, "max_ngram_size": 3},
    {"num_assistant_tokens": 5, "max_ngram_size": 3},
)
_BLOCK_TOKENS, _SPARE_BLOCKS = 32, 4  # of its paged cache on a CPU


class OpenVinoPeer:
    name = "openvino-genai"

    def __init__(self, setup: PeerSetup) -> None:
        self._openvino, self._genai = _import_openvino()
        self._setup = setup
        limits = "".join(
            f", {name}={os.environ[name]}" for name in ISA_LIMITS if name in os.environ
        )
        self.description = self.build = f"OpenVINO GenAI {version('openvino-genai')}{limits}"
        self.remarks: list[str] = []
        weights = {
            f"{setup.precision}, {_spelt(each) or 'its defaults'}": each for each in _ARITHMETIC
        }
        attention = {_spelt(each): each for each in _ATTENTION}
        drafting = _DRAFTING if setup.draft else ()
        self._drafts = {f"{kind} draft, {_spelt(each)}": kind for kind, each in drafting}
        drafts = {f"{kind} draft, {_spelt(each)}": each for kind, each in drafting}
        lookups = {f"prompt_lookup, {_spelt(each)}": each for each in _LOOKUPS}
        self._options = {"": {}, **weights, **attention, **drafts, **lookups}
        self.menu = Menu([*weights], [*attention], [*drafts], [*lookups], [_spelt(_UNPAGED)])
        self._folders: dict[tuple[str, str], Path] = {}
        self._pipelines: dict[Choice, Any] = {}

    def answer(
        self, choice: Choice, prompt: Sequence[int], max_tokens: int, stops: bool = True
    ) -> Timing:
        room = self._setup.answer_room(prompt, max_tokens)
        try:
            if choice not in self._pipelines:
                self._pipelines[choice] = self._load(choice)
                self._generate(choice, self._setup.warm_up_prompt(), 8, False)
            return self._generate(choice, prompt, room, stops)
        except (RuntimeError, MemoryError) as error:
            raise PeerAbsent(f"it failed: {' '.join(str(error).split())[-300:]}") from error

    def pass_seconds(self, rows: int, context_tokens: int) -> None:
        return None

    def unload(self) -> None:
        self._pipelines.clear()

    def _load(self, choice: Choice) -> Any:
        setup, genai = self._setup, self._genai
        device: dict[str, Any] = {
            "INFERENCE_NUM_THREADS": setup.threads,
            "ENABLE_HYPER_THREADING": True,  # or it may take fewer threads than it is given
            **self._options[choice.weights],
            **self._options[choice.attention],
        }
        pipeline: dict[str, Any] = {}
        if self._options[choice.attention] != _UNPAGED:
            scheduler = pipeline["scheduler_config"] = genai.SchedulerConfig()
            scheduler.enable_prefix_caching = False
            scheduler.max_num_batched_tokens = device.pop(_CHUNK, 2 * setup.context)
            # Or the cache would grow while the clock runs.
            scheduler.num_kv_blocks = setup.context // _BLOCK_TOKENS + _SPARE_BLOCKS
        if setup.draft and choice.speculation in self._drafts:
            folder = self._folder(setup.draft, self._drafts[choice.speculation])
            pipeline["draft_model"] = genai.draft_model(folder, "CPU", **device, **pipeline)
        elif choice.speculation:
            pipeline["prompt_lookup"] = True
        target = self._folder(setup.target, setup.precision)
        return genai.LLMPipeline(target, "CPU", **device, **pipeline)

    def _generate(self, choice: Choice, prompt: Sequence[int], room: int, stops: bool) -> Timing:
        config = self._genai.GenerationConfig(
            max_new_tokens=room,
            ignore_eos=not stops,
            stop_token_ids=set(self._setup.stop_tokens if stops else ()),
            **self._options[choice.speculation],
        )
        ids = self._openvino.Tensor(np.array([prompt], np.int64))

        start = time.perf_counter()
        result = self._pipelines[choice].generate(ids, config)
        seconds = time.perf_counter() - start

        wait_until_idle()
        tokens, metrics = list(result.tokens[0]), result.perf_metrics
        prefill = metrics.get_ttft().mean / 1000
        passes = len(metrics.raw_metrics.m_new_token_times) - 1
        return Timing(tokens, prefill, seconds - prefill if len(tokens) > 1 else 0.0, passes)

    def _folder(self, source: str, precision: str) -> Path:
        if (key := (source, precision)) not in self._folders:
            self._folders[key] = exported(self._setup.checkpoint(source), precision, self._setup)
        return self._folders[key]


def _spelt(options: Options) -> str:
    return ", ".join(f"{key}={value}" for key, value in options.items())


def _import_openvino() -> tuple[Any, Any]:
    # Importing it reports to its makers. Without this package, it uses a stub that does nothing.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    try:
        import openvino
        import openvino_genai
    except ImportError as error:
        raise PeerAbsent(f"openvino-genai is not installed ({error})") from error
    return openvino, openvino_genai


def exported(checkpoint: Checkpoint, precision: str, setup: PeerSetup) -> Path:
    def convert(folder: Path) -> None:
        try:
            version("optimum-intel")
        except PackageNotFoundError as error:
            raise PeerAbsent("converting a model needs optimum-intel installed") from error
        setup.notify(f"openvino-genai: converting {checkpoint.name} to {precision}")
        model = ("--model", checkpoint.folder.absolute(), "--task", "text-generation-with-past")
        optimum_cli("export", "openvino", *model, *_EXPORTS[precision].split(), folder)

    recipe = f"{version('openvino')} {_EXPORTS[precision]}"
    return converted(setup.cache, checkpoint, f"openvino-{precision}", recipe, convert)
