"""optimum as a peer: its own export and quantiser, and transformers' `generate` over them."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from edgespec.backends.native.extension import kernel_sets
from edgespec.backends.onnx.providers import silence_telemetry
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.report.peers.cache import converted
from edgespec.report.peers.contract import Method, PeerAbsent, PeerSetup, Timing, wait_until_idle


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
        self._setup = setup
        self.description = (
            f"optimum-onnx {version('optimum-onnx')} on ONNX Runtime {onnxruntime.__version__}"
        )
        self._weights = "fp32" if setup.precision == "f16" else f"dynamic int8 for {_cpu_kind()}"
        folder = _exported(setup.checkpoint(setup.target), setup)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = setup.threads, 4
        self._model: Any = ORTModelForCausalLM.from_pretrained(
            folder, file_name=next(folder.glob("*.onnx")).name, session_options=options
        )

    def candidates(self) -> list[Method]:
        return [
            Method(self.name, "plain", f"{self._weights}, {label}", partial(self._answer, bound))
            for bound, label in ((False, "no IO binding"), (True, "IO binding"))
        ]

    def pass_seconds(self, rows: int, context_tokens: int) -> None:
        return None

    def close(self) -> None:
        self._model = None

    def _answer(self, binds_io: bool, prompt: Sequence[int], max_tokens: int) -> Timing:
        import torch

        room, clock = self._setup.answer_room(prompt, max_tokens), _Clock()
        if self._model is None:
            raise EdgespecError(f"{self.name} was used after closing")
        torch.set_num_threads(1)  # its idle workers would spin on ONNX Runtime's cores
        self._model.use_io_binding = binds_io
        ids = torch.tensor([list(prompt)])
        written = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=room,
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
        _optimum_cli("export", "onnx", "--model", checkpoint.folder.absolute(), *task, floats)
        if weights == "int8":
            how = (f"--{_cpu_kind()}", "--per_channel")
            _optimum_cli("onnxruntime", "quantize", *how, "--onnx_model", floats, "-o", folder)

    recipe = f"{version('optimum-onnx')} {_cpu_kind()}"
    return converted(setup.cache, checkpoint, f"optimum-{weights}", recipe, convert)


def _optimum_cli(*arguments: str | Path) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "optimum.commands.optimum_cli", *arguments],
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode != 0:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise PeerAbsent(
            f"optimum-cli {arguments[0]} failed with status {done.returncode}: {last_line[-300:]}"
        )
