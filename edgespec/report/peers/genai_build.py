"""Converts a checkpoint with onnxruntime-genai's own model builder."""

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from edgespec.export.hf.checkpoint import Checkpoint
from edgespec.report.peers.cache import converted
from edgespec.report.peers.contract import PeerAbsent, PeerSetup

# The builder has no 16-bit models for the CPU.
WEIGHTS = {"int4": "int4", "int8": "int8", "f16": "fp32"}

# Accuracy level 4 is int8 activations. The builder shares tied embeddings with the head unasked.
_OPTIONS = {
    "int4": ("accuracy_level=4", "block_size=32", "op_types_to_quantize=MatMul/Gather"),
    "int8": ("accuracy_level=4", "block_size=32"),
    "fp32": (),
}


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
