"""On a local model, no command opens a connection. This needs strace."""

import os
import re
import shutil
import signal
import subprocess
from urllib.request import urlopen

import psutil
import pytest
from commands import EDGESPEC

pytestmark = [
    pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed"),
    pytest.mark.slow,
]

BENCH = ["--limit", "1", "--max-tokens", "4", "--early-exit", "off", "--pass-context", "8"]


@pytest.mark.parametrize("backend", ["native", "onnx", "gguf"])
def test_no_command_connects(tiny_source, few_prompts, tmp_path, backend):
    if backend == "gguf":
        pytest.importorskip("llama_cpp")
    # ONNX Runtime keeps quiet by itself where it sees the variables of a CI service.
    env = {
        name: os.environ[name]
        for name in ("PATH", "PYTHONPATH", "EDGESPEC_CACHE")
        if name in os.environ
    }
    env["HOME"] = str(tmp_path)

    def traced(*arguments, **options):
        trace = [
            "strace",
            "-fqA",
            "--seccomp-bpf",
            "-e",
            "trace=%network",
            "-o",
            tmp_path / "trace",
        ]
        return subprocess.Popen(
            [*trace, *EDGESPEC, *arguments], env=env, stdin=subprocess.DEVNULL, **options
        )

    model, flags = tmp_path / "out", ["--backend", backend]
    quick = (
        [] if backend == "native" else ["--calibration", few_prompts, "--tables-from-calibration"]
    )
    kind = "gguf" if backend == "gguf" else "onnx"
    for arguments in (
        ["export", tiny_source, "-o", model, "--format", kind, *quick],
        ["inspect", model],
        ["run", model, "Hi", "--max-tokens", "4", *flags],
        ["bench", model, *BENCH, *flags],
    ):
        assert traced(*arguments).wait() == 0
    with traced("serve", model, "--port", "0", *flags, stderr=subprocess.PIPE, text=True) as server:
        url = next(line for line in server.stderr if line.startswith("Chat at")).split()[2]
        reply = urlopen(f"{url}/v1/completions", b'{"prompt": "Hi"}', timeout=30)
        psutil.Process(server.pid).children()[0].send_signal(signal.SIGINT)
    trace = (tmp_path / "trace").read_text()
    assert reply.status == 200 and "listen(" in trace
    assert not re.findall(r"(?:connect|send\w+)\(.*AF_INET.*", trace)
    assert not list(tmp_path.rglob("Microsoft"))  # where its telemetry keeps a device's id
