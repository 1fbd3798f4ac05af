"""`edgespec serve` in a process of its own, under many clients."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import psutil
import pytest
from tiny_models import write_tiny_checkpoint

import edgespec

pytestmark = pytest.mark.slow

SERVE = "from edgespec.cli import main; main()"
KINDS = 41  # coprime with the cycles of streaming and leaving


def question(number):
    kind = number % KINDS
    messages = [{"role": "user", "content": f"Question {kind} is {'the ' * kind}"}]
    return messages, {"max_tokens": 12, "temperature": kind % 2 * 0.8, "seed": kind}


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path / "cache"))
    return write_tiny_checkpoint(tmp_path / "tiny")


@pytest.fixture
def server(checkpoint, tmp_path, eventually):
    log = tmp_path / "stderr"
    command = [sys.executable, "-c", SERVE]
    arguments = ["serve", str(checkpoint), "--port", "0", "--threads", "1"]
    edgespec.load(checkpoint).close()  # exports here, so that the server's memory is serving's
    with log.open("w") as stderr:
        environment = os.environ | {"EDGESPEC_API_KEY": "key"}
        process = subprocess.Popen([*command, *arguments], stderr=stderr, env=environment)
    try:
        eventually(lambda: re.search(r"http://127\.0\.0\.1:\d+\s", log.read_text()))
        yield psutil.Process(process.pid), int(re.search(r"\.1:(\d+)", log.read_text())[1])
        process.send_signal(signal.SIGINT)
        process.wait(10)
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()
        process.wait()


def test_two_thousand_requests_from_sixteen_clients(server, checkpoint):
    process, port = server
    with edgespec.load(checkpoint, threads=1) as model:
        questions = map(question, range(KINDS))
        expected = [model.generate(messages, **options).text for messages, options in questions]
    assert len(set(expected)) > KINDS // 2
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()

    def ask(number):
        messages, options = question(number)
        request = {"model": "any", "messages": messages, **options}
        if number % 10 == 0:  # leaves while it waits
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                headers = {"Authorization": "Bearer key"}
                connection.request("POST", "/v1/chat/completions", json.dumps(request), headers)
        elif number % 10 == 5:  # leaves in mid-answer
            with client.chat.completions.create(
                **request | {"max_tokens": 300}, stream=True
            ) as events:
                assert expected[number % KINDS].startswith(
                    next(events).choices[0].delta.content[:4]
                )
        elif number % 2:
            events = client.chat.completions.create(**request, stream=True)
            assert "".join(e.choices[0].delta.content for e in events) == expected[number % KINDS]
        else:
            reply = client.chat.completions.create(**request)
            assert reply.choices[0].message.content == expected[number % KINDS]

    with client, ThreadPoolExecutor(16) as clients:
        list(clients.map(ask, range(1200)))  # each thread's heap takes a while to settle
        before = process.memory_info().rss
        list(clients.map(ask, range(2000)))
        assert process.memory_info().rss < 1.05 * before
