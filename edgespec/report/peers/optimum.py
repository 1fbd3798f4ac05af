"""optimum as a peer: its own export and quantiser, and transformers' `generate` over them."""

import platform
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from edgespec.backends.native.extension import kernel_sets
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
from edgespec.report.peers.optimum_cli import optimum_cli

_BINDS_IO = {"no IO binding": False, "IO binding": True}
_LONGEST_PROMPT = 4096  # its memory grows with the square of this


class OptimumPeer:
    """It has no 4-bit weights, and its cache is a tuple, which assisted generation cannot crop."""

    name = "optimum"

    def __init__(self, setup: PeerSetup) -> None:
        silence_telemetry()
        try:
            import onnxruntime
            from optimum.onnxruntime import ORTModelForCausalLM
        except (ImportError, RuntimeError) as error:  # the second: an unsuitable transformers
            raise PeerAbsent(f"optimum-onnx is not installed ({error})") from error
        self._setup, self._model_type = setup, ORTModelForCausalLM
        self.description = self.build = (
            f"optimum-onnx {version('optimum-onnx')} on ONNX Runtime {onnxruntime.__version__}"
        )
        self.remarks: list[str] = []
        weights = "fp32" if setup.precision == "f16" else f"dynamic int8 for {_cpu_kind()}"
        self.menu = Menu([weights], list(_BINDS_IO))
        self._folder = _exported(setup.checkpoint(setup.target), setup)
        self._options = onnxruntime.SessionOptions()
        self._options.intra_op_num_threads, self._options.log_severity_level = setup.threads, 4
        self._model: Any = None

    def pass_seconds(self, rows: int, context_tokens: int) -> None:
        return None

    def unload(self) -> None:
        self._model = None

    def answer(
        self, choice: Choice, prompt: Sequence[int], max_tokens: int, stops: bool = True
    ) -> Timing:
        import torch

        room, clock = self._setup.answer_room(prompt, max_tokens), _Clock()
        if len(prompt) > _LONGEST_PROMPT:
            raise PeerAbsent(
                "it holds a whole prompt's attention and logits at once, "
                f"so it is not given more than {_LONGEST_PROMPT} tokens"
            )
        if self._model is None:
            file = next(self._folder.glob("*.onnx")).name
            self._model = self._model_type.from_pretrained(
                self._folder, file_name=file, session_options=self._options
            )
            self.answer(choice, self._setup.warm_up_prompt(), 2)
        torch.set_num_threads(1)  # its idle workers would spin on ONNX Runtime's cores
        self._model.use_io_binding = _BINDS_IO[choice.attention]
        ids = torch.tensor([list(prompt)])
        written = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=room,
            min_new_tokens=0 if stops else room,
            eos_token_id=list(self._setup.stop_tokens),
            pad_token_id=0,
            streamer=clock,
        )
        wait_until_idle()
        started, first, last = clock.times[0], clock.times[1], clock.times[-1]
        tokens = written[0, len(prompt) :].tolist()
        return Timing(tokens, first - started, last - first, len(tokens) - 1)


class _Clock:
    """A streamer, which `generate` gives the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _cpu_kind() -> str:
    if platform.machine().lower() in ("arm64", "aarch64"):
        return "arm64"
    return "avx512_vnni" if any("vnni" in name for name in kernel_sets()) else "avx2"


def _exported(checkpoint: Checkpoint, setup: PeerSetup) -> Path:
    weights = "fp32" if setup.precision == "f16" else "int8"

    def convert(folder: Path) -> None:
        setup.notify(f"optimum: converting {checkpoint.name} to {weights}")
        floats = folder if weights == "fp32" else folder.with_name("floats")
        task = ("--task", "text-generation-with-past")
        optimum_cli("export", "onnx", "--model", checkpoint.folder.absolute(), *task, floats)
        if weights == "int8":
            how = (f"--{_cpu_kind()}", "--per_channel")
            optimum_cli("onnxruntime", "quantize", *how, "--onnx_model", floats, "-o", folder)

    recipe = f"{version('optimum-onnx')} {_cpu_kind()}"
    return converted(setup.cache, checkpoint, f"optimum-{weights}", recipe, convert)
