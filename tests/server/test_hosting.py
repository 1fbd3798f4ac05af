"""Keys that the server makes, and connections that do nothing."""

import contextlib
import json
import os
import re
import socket
import struct
import subprocess
import threading
from types import SimpleNamespace

import openai
import pytest
from commands import EDGESPEC, command

from edgespec.server import hosting, serve


def admits(url, key):
    try:
        return bool(
            openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0).models.list().data
        )
    except openai.AuthenticationError:
        return False


def test_an_empty_key_is_refused_before_the_model_is_looked_for():
    status, _, log = command("serve", "./absent", env=os.environ | {"EDGESPEC_API_KEY": ""})
    assert status == 2 and "API key must not be empty" in log


def test_on_a_phone_a_key_is_made_and_shown(drafted_bundle):
    program, env = [*EDGESPEC, "serve", drafted_bundle, "--port", "0"], {"TERMUX_VERSION": "0.118"}
    with subprocess.Popen(
        program, env=os.environ | env, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Chat at"))
            url, key = re.match(r"Chat at (\S+)/#key=(\w{32}) ", line).groups()
            assert admits(url, key) and not admits(url, "guess")
        finally:
            server.kill()


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0"])
def test_beyond_loopback_a_key_is_made_and_logged(model, host, monkeypatch, caplog, address):
    keys = []
    with monkeypatch.context() as patch:  # nothing is ever served on that address
        patch.setattr(hosting, "create_app", lambda _, api_key, **__: keys.append(api_key))
        patch.setattr(hosting, "Server", lambda _: SimpleNamespace(run=len))
        serve(model, address, 0)
    assert (re.findall(r"API key (\w{32})", caplog.text) or [None]) == keys
    assert admits(host(model, api_key=keys[0]).url, "guess") == (address == "127.0.0.1")


@contextlib.contextmanager
def connections(hosted, count, sent=b""):
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", hosted.port)
        opened = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(count)]
        for connection in opened:
            connection.sendall(sent)
        yield opened


def test_silent_connections_make_way(hosted):
    with connections(hosted, 300):
        assert hosted.client().models.list().data


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHost: loc"])
def test_silent_connections_time_out(hosted, monkeypatch, sent):
    monkeypatch.setattr("edgespec.server.connections.HEADER_SECONDS", 0.1)
    with connections(hosted, 1, sent) as (connection,):
        assert connection.recv(1) == b""


def test_a_slow_answer_is_no_silence(host, puppet, monkeypatch):
    monkeypatch.setattr("edgespec.server.connections.HEADER_SECONDS", 0.2)
    client = host(puppet).client()
    threading.Timer(0.8, puppet.release.set).start()
    assert client.completions.create(model="any", prompt="a").choices[0].text == "Hello"


def test_clients_that_leave_write_nothing_to_the_log(host, puppet, caplog, eventually):
    puppet.script = ["word "] * 2000
    hosted, body = host(puppet), json.dumps({"prompt": "a", "stream": True})
    request = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    request += f"Content-Length: {len(body)}\r\n\r\n{body}"
    for _ in range(20):
        with connections(hosted, 1, request.encode()) as (connection,):
            assert connection.recv(1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    eventually(lambda: not hosted.server.server_state.tasks)
    assert not caplog.records
