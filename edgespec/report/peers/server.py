"""Starts a `llama-server` program, llama.cpp's or its fork's, and asks it for timed answers."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from edgespec.report.peers.contract import UNTOLD, PeerAbsent, Timing

_HOST = "127.0.0.1"
_START_SECONDS = 600
_POLL_SECONDS = 0.05
_LOG_LINES, _LOG_CHARACTERS = 3, 500
_GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1}
_WARM_UP = (
    "The ferry left the quay a little after seven, with two lorries, a dozen bicycles and the "
    "morning's post on board, and by the time that it had rounded the headland the"
)


@contextlib.contextmanager
def serving(command: Sequence[str], model: Path, threads: int, context: int) -> Iterator["Server"]:
    """`command` is the program's absolute path, and any flags."""
    with socket.socket() as free:
        free.bind((_HOST, 0))
        port = free.getsockname()[1]
    flags = ("-m", model.absolute(), "-t", threads, "-tb", threads, "-c", context, "-np", 1)
    flags_of_ours = (*flags, "--cache-ram", 0, "--host", _HOST, "--port", port)
    tether = (sys.executable, "-I", "-S", Path(__file__).with_name("tether.py"))
    with (
        tempfile.TemporaryDirectory() as folder,
        (log := Path(folder, "output")).open("wb") as output,
        subprocess.Popen(  # leaving this closes the tether's input, and waits
            [str(word) for word in (*tether, *command, *flags_of_ours)],
            cwd=folder,  # where it may write logs of its own
            # These would set options behind the report's back.
            env={name: text for name, text in os.environ.items() if not name.startswith("LLAMA_")},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        server = Server(process, port, log)
        server.wait_until_ready()
        yield server


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self._process, self._port, self._log = process, port, log

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self._request("GET", "/health", timeout=5)[0] == http.HTTPStatus.OK:
                    return
            time.sleep(_POLL_SECONDS)
        raise self._failure("did not start")

    def warm_up(self) -> None:
        self._complete({"prompt": _WARM_UP, "n_predict": 4})

    def answer(
        self, prompt: Sequence[int], max_tokens: int, banned: Sequence[int] | None = None
    ) -> Timing:
        """With `banned`, neither those tokens nor its own stop tokens can end the answer."""
        asked = {"prompt": list(prompt), "n_predict": max_tokens, "return_tokens": True}
        if banned is not None:
            asked |= {"ignore_eos": True, "logit_bias": [[token, False] for token in banned]}
        reply = self._complete(asked)
        try:
            timings = reply["timings"]
            read, written = timings["prompt_n"], timings["predicted_n"]
            passes = max(written - 1 - timings.get("draft_n_accepted", 0), 0)
            timing = Timing(
                reply.get("tokens") or [UNTOLD] * written,  # ik_llama.cpp gives only text
                timings["prompt_ms"] / 1000,
                timings["predicted_ms"] / 1000 if written > 1 else 0.0,
                passes if reply.get("tokens") else None,  # nor does it count its draft tokens
                text="" if reply.get("tokens") else reply["content"],
            )
        except (KeyError, TypeError) as error:
            raise self._failure(f"gave no timings ({error})") from error
        if read != len(prompt):
            raise self._failure(f"read {read} of a prompt's {len(prompt)} tokens")
        return timing

    def features(self) -> str:
        """The CPU features that its log says it was built for."""
        line = re.search(r"system.info.*", self._output())
        return " ".join(re.findall(r"\b([A-Z][A-Z\d_]+) = 1\b", line[0])) if line else ""

    def _complete(self, asked: dict[str, Any]) -> Any:
        body = json.dumps(asked | _GREEDY | {"cache_prompt": False})
        try:
            status, content = self._request("POST", "/completion", body)
            if status != http.HTTPStatus.OK:
                raise self._failure(f"refused a request with {content[:200]}")
            return json.loads(content)
        except (OSError, http.client.HTTPException, ValueError) as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)  # if it is dying, for its status and its last words
            raise self._failure("did not answer") from error

    def _request(
        self, method: str, path: str, body: str | None = None, timeout: float | None = None
    ) -> tuple[int, str]:
        # Unlike urllib, this knows no proxy and follows no redirect.
        connection = http.client.HTTPConnection(_HOST, self._port, timeout)
        with contextlib.closing(connection):
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")

    def _output(self) -> str:
        return self._log.read_text("utf-8", errors="replace")

    def _failure(self, what: str) -> PeerAbsent:
        status = self._process.poll()
        ended = "" if status is None else f", and ended with status {status}"
        lines = [line.strip() for line in self._output().splitlines() if line.strip()]
        last = " | ".join(lines[-_LOG_LINES:])[-_LOG_CHARACTERS:]
        return PeerAbsent(f"llama-server {what}{ended}: {last or 'its log is empty'}")
