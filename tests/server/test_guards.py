"""Limits, access, and clients that leave."""

import http.client
import json
import socket
from contextlib import closing

import openai
import pytest

from edgespec.errors import EdgespecError, UsageError
from edgespec.server import create_app, serve

ASK = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}


def begin(hosted, body=ASK, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", hosted.port, timeout=10)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("POST", "/v1/chat/completions", data, headers or {})
    return connection


def finish(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "Laptop.test"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(host, model, headers, status):
    assert finish(begin(host(model, allowed_hosts=["laptop.test"]), ASK, headers))[0] == status


def test_an_allowed_origin_may_call_after_its_preflight(host, model):
    origin = {"Origin": "http://localhost:5173"}
    hosted = host(model, api_key="right", allowed_origins=["http://localhost:5173/"])
    with closing(http.client.HTTPConnection("127.0.0.1", hosted.port, timeout=10)) as connection:
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "a"}
        connection.request("OPTIONS", "/v1/chat/completions", headers=origin | asked)
        assert connection.getresponse().headers["Access-Control-Allow-Origin"] == origin["Origin"]
    key = {"Authorization": "Bearer right"}
    assert finish(begin(hosted, ASK, origin | key))[0] == 200
    assert finish(begin(hosted, ASK, origin))[0] == 401
    assert finish(begin(hosted, ASK, {"Origin": "http://localhost:5174"} | key))[0] == 403
    for refused in ("*", "localhost:5173", "http://localhost/app"):
        with pytest.raises(UsageError, match="origin"):
            create_app(model, allowed_origins=[refused])


def test_the_key_is_checked(host, model):
    hosted = host(model, api_key="right")
    assert hosted.client("right").chat.completions.create(**ASK).usage.completion_tokens
    with pytest.raises(openai.AuthenticationError):
        hosted.client("wrong").models.list()
    assert finish(begin(hosted))[0] == 401
    assert finish(begin(hosted, ASK, {"Authorization": "Bearer \xe9"}))[0] == 401
    with pytest.raises(UsageError, match="API key"):
        create_app(model, api_key="")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff{", "not valid JSON"),
        (b'{"temperature": NaN}', "NaN"),
        (b"[]", "JSON object"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "surrogate"),
        (b'{"messages": [{"role": "user"}], "max_tokens": "\\ud800"}', "max_tokens"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="too deep to parse"),
        pytest.param(b'{"a":' * 200 + b"1" + b"}" * 200, "nested", id="too deep to walk"),
    ],
)
def test_a_malformed_body_is_a_400(hosted, body, cause):
    status, text = finish(begin(hosted, body))
    assert status == 400
    assert cause in json.loads(text)["error"]["message"]


def test_the_body_is_bounded_with_or_without_a_length(host, model):
    hosted = host(model, max_body_bytes=1000)
    assert finish(begin(hosted, b" " * 1001))[0] == 413
    assert finish(begin(hosted, iter([b" " * 600] * 2)))[0] == 413


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[], ["Hello"]], ids=["in the prompt", "in the answer"])
def test_a_client_that_leaves_stops_its_generation(host, puppet, eventually, stream, script):
    puppet.script = script
    connection = begin(host(puppet), ASK | {"stream": stream})
    eventually(lambda: puppet.calls)
    assert not puppet.calls[0]["ended"].is_set()
    connection.close()
    assert puppet.calls[0]["ended"].wait(10)


def test_the_queue_is_bounded_and_a_leaver_frees_its_place(host, puppet, eventually):
    hosted = host(puppet, max_queue=1)
    unfinished = hosted.server.config.app.state.jobs.unfinished
    first = begin(hosted, ASK | {"seed": 1})
    eventually(lambda: puppet.calls)
    leaver = begin(hosted, ASK | {"seed": 2})
    eventually(lambda: len(unfinished) == 2)
    assert finish(begin(hosted, ASK | {"seed": 3}))[0] == 429
    leaver.close()
    eventually(lambda: len(unfinished) == 1)
    last = begin(hosted, ASK | {"seed": 4})
    eventually(lambda: len(unfinished) == 2)
    puppet.release.set()
    assert finish(first)[0] == finish(last)[0] == 200
    assert [call["seed"] for call in puppet.calls] == [1, 4]


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_in_mid_answer_is_reported_and_survived(host, puppet, stream):
    client = host(puppet).client()
    puppet.script = ["Hello", RuntimeError("private detail")]
    with pytest.raises(openai.APIError, match="its log has the cause"):
        list(client.chat.completions.create(**ASK, stream=stream))
    puppet.script = ["Again"]
    puppet.release.set()
    assert client.chat.completions.create(**ASK).choices[0].message.content == "Again"


def test_shutting_down_ends_the_answer_under_way(host, puppet, eventually):
    hosted = host(puppet)
    connection = begin(hosted)
    eventually(lambda: puppet.calls)
    hosted.server.should_exit = True
    assert finish(connection)[0] == 503


def test_a_port_in_use_is_named(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(EdgespecError, match=f"cannot listen on 127.0.0.1 port {port}"):
            serve(model, "127.0.0.1", port)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [([[[1]]] * 200_000, "opening brackets"), (ASK["messages"] * 10_001, "the most is 10,000")],
    ids=["brackets", "messages"],
)
def test_a_request_of_too_many_parts_is_refused(hosted, messages, cause):
    status, text = finish(begin(hosted, ASK | {"messages": messages}))
    assert status == 400 and cause in text
