"""Runs `optimum-cli` in a process of its own, which keeps torch out of the benchmark's."""

import os
import subprocess
import sys
from pathlib import Path

from edgespec.report.peers.contract import PeerAbsent

# It loads OpenVINO and NNCF if they are installed, and both report their use unless told not to.
# Older releases of their telemetry know only CI.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "CI": "true"}


def optimum_cli(*arguments: str | Path) -> None:
    done = subprocess.run(
        [sys.executable, "-P", "-m", "optimum.commands.optimum_cli", *arguments],
        env=os.environ | _OFFLINE,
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
