import signal
import subprocess
import sys

import psutil
import pytest
from mock_llama_server import requests, write_mock

from edgespec.errors import UsageError
from edgespec.report.peers import PeerAbsent, parse_peers
from edgespec.report.peers.server import serving

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the mock is a script")


@pytest.fixture
def program(tmp_path):
    return write_mock(tmp_path / "llama")


def started(program, *flags):
    return serving([str(program), *flags], program.with_name("model.gguf"), 1, 64)


def test_an_answer_is_local_uncached_and_timed_by_the_server(program, monkeypatch):
    monkeypatch.setenv("http_proxy", "unusable://")
    with started(program, "-fa", "on", "-md", "draft") as server:
        timing = server.answer([4, 5, 6], 9, banned=[2])
        assert server.features() == "AVX2"
    assert (timing.tokens, timing.target_passes) == ([7] * 9, 4)
    assert (timing.prefill_seconds, timing.decode_seconds) == (0.003, 0.048)
    (asked,) = requests(program)
    assert "--cache-ram 0 --host 127.0.0.1" in asked["flags"]
    assert (asked["cache_prompt"], asked["logit_bias"]) == (False, [[2, False]])
    assert not psutil.pid_exists(asked["pid"])


def test_the_fork_is_compared_by_its_text(tmp_path):
    with started(write_mock(tmp_path, fork=True)) as server:
        timing = server.answer([4], 5)
    assert len(timing.tokens) == 5
    assert timing.agrees_with(type(timing)(timing.tokens, 0, 0, text="777"))
    assert not timing.agrees_with(type(timing)(timing.tokens, 0, 0, text="77877"))


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("fails", "-np", "did not start, and ended with status 1: .*the mock cannot do that"),
        ("fails", "3 tokens", "did not answer, and ended with status 3: .*out of memory"),
        ("reuses", "", "read 2 of a prompt's 3 tokens"),
    ],
)
def test_a_failure_gives_its_reason(program, file, text, reason):
    program.with_name(file).write_text(text)
    with pytest.raises(PeerAbsent, match=reason), started(program) as server:
        server.answer([4, 5, 6], 2)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_a_server_dies_with_the_benchmark(program, ending):
    script = """import pathlib, signal, sys, time
from edgespec.report.peers.server import serving
signal.signal(signal.SIGINT, signal.default_int_handler)
with serving(sys.argv[1:], pathlib.Path("model"), 1, 64):
    print(flush=True)
    time.sleep(60)"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-P", "-c", script, program], **pipes) as benchmark:
        benchmark.stdout.readline()
        tether, server = psutil.Process(benchmark.pid).children(recursive=True)
        assert str(program) in server.cmdline() and server.ppid() == tether.pid
        benchmark.send_signal(getattr(signal, ending))
    server.wait(10)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("vllm", "openvino-genai"),
        ("ik_llama.cpp", "needs the path"),
        ("llama.cpp=", "needs the path"),
        ("llama.cpp={0}/absent", "does not exist"),
        ("llama.cpp={0}", "is not a program"),
        ("llama.cpp={0}/llama-quantize", "no working llama-server"),
        ("ik_llama.cpp={0}/llama-server", "name it llama.cpp="),
        ("optimum={0}/llama-server", "takes no path"),
        ("llama.cpp,llama.cpp={0}/llama-server", "twice"),
    ],
)
def test_a_wrong_peer_or_path_is_a_usage_error(program, text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_peers(text.format(program.parent))


def test_a_program_is_found_from_the_current_folder(program, monkeypatch):
    monkeypatch.chdir(program.parent.parent)
    served, bare = parse_peers("llama.cpp=llama/llama-server, optimum,optimum")
    assert (served.program, served.version, bare.program) == (program.resolve(), "1 (mock)", None)
