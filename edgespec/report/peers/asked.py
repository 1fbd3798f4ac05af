"""Reads `--against`, and checks the programs that it names before any long work."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from edgespec.errors import UsageError
from edgespec.options import check_choice

LLAMA, IK_LLAMA = "llama.cpp", "ik_llama.cpp"
PEERS = (LLAMA, IK_LLAMA, "openvino-genai", "onnxruntime-genai", "optimum")
_REPLY_SECONDS = 30


@dataclass(frozen=True)
class Asked:
    name: str  # one of PEERS
    program: Path | None = None  # the user's llama-server
    version: str = ""  # as that program gives it


def parse_peers(text: str) -> list[Asked]:
    """From `NAME[=PATH],...`."""
    found: dict[str, Asked] = {}
    for entry in dict.fromkeys(filter(None, map(str.strip, text.split(",")))):
        name, has_path, path = entry.partition("=")
        check_choice("--against", name, PEERS)
        if name in found:
            raise UsageError(f"--against names {name} twice")
        if has_path and name not in (LLAMA, IK_LLAMA):
            raise UsageError(f"--against {name} takes no path: it is a Python package")
        if not path and (has_path or name == IK_LLAMA):
            raise UsageError(f"--against {name}=PATH needs the path of its llama-server program")
        found[name] = _server(name, path) if path else Asked(name)
    return list(found.values())


def _server(name: str, path: str) -> Asked:
    refusal = f"--against {name}={path}"
    if not (found := shutil.which(place := os.path.expanduser(path))):  # noqa: PTH111
        there = Path(place).exists()
        why = "is not a program: name llama-server itself" if there else "does not exist"
        raise UsageError(f"{refusal}: that {why}")
    program = Path(found).resolve()
    try:
        usage, version = _output(program, "--help"), _output(program, "--version")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"{refusal}: it does not run ({error})") from error
    if not (line := re.search(r"^version: (.+)", version, re.MULTILINE)) or "--port" not in usage:
        said = version.strip().rpartition("\n")[2][:200]
        raise UsageError(f"{refusal}: that is no working llama-server (--version gave {said!r})")
    if (real := IK_LLAMA if "--run-time-repack" in usage else LLAMA) != name:
        raise UsageError(f"{refusal}: that is {real}'s llama-server, so name it {real}={path}")
    return Asked(name, program, line[1].strip())


def _output(program: Path, flag: str) -> str:
    with tempfile.TemporaryDirectory() as folder:  # where it may leave a log
        return subprocess.run(
            [program, flag],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_REPLY_SECONDS,
        ).stdout
