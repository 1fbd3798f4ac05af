import asyncio
import dataclasses
import threading
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import openai
import pytest
from tiny_models import CHAT_TEMPLATE, quick_recipe, write_tiny_checkpoint

import edgespec
from edgespec.export.pipeline import export_bundle
from edgespec.server import create_app
from edgespec.server.hosting import Server, listen

TOOL_AWARE_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{% for call in message.tool_calls %}"
    "{{ call.function.arguments.keys() | join }}{% endfor %}{% endfor %}" + CHAT_TEMPLATE
)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = write_tiny_checkpoint(tmp_path_factory.mktemp("served") / "tiny")
    (folder / "chat_template.jinja").write_text(TOOL_AWARE_TEMPLATE)
    bundle = export_bundle(quick_recipe(folder), folder.parent / "bundle")
    with edgespec.load(bundle.folder, threads=1) as loaded:
        yield loaded


class Puppet:
    """A model that says `script`, then holds its answer open until released or cancelled."""

    def __init__(self, model):
        self.name, self.context, self.codec = model.name, model.context, model.codec
        self.scheduler, self._place = SimpleNamespace(places=1), asyncio.Lock()
        self.script = ["Hello"]
        self.release = threading.Event()
        self.calls = []  # the keywords of each call, with its prompt and an event for its end
        self._last = list(model.stream("hi", max_tokens=1))[-1]

    async def astream(self, prompt, **keywords):
        async with self._place:
            self.calls.append(call := {"prompt": prompt, "ended": threading.Event(), **keywords})
            try:
                for step, text in enumerate(self.script):
                    yield self._chunk(text, step % 2 == 1)
                while not self.release.is_set():
                    await asyncio.sleep(0.005)
            finally:
                call["ended"].set()
        whole = dict.fromkeys(("text", "answer"), "".join(self.script))
        result = dataclasses.replace(self._last.result, **whole, finish_reason="stop")
        yield dataclasses.replace(self._chunk("", False), result=result)

    def _chunk(self, text, is_guessed):
        if isinstance(text, Exception):
            raise text
        tokens = self.codec.tokenizer.encode(text, False)
        return edgespec.Chunk(text, tokens, [is_guessed] * len(tokens), answer=text)


@pytest.fixture
def puppet(model):
    return Puppet(model)


@dataclasses.dataclass
class Hosted:
    port: int
    server: Server

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def client(self, api_key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=20)


@contextmanager
def _hosted(model, **options):
    server = Server(create_app(model, **options))
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Hosted(port, server)
        finally:
            server.should_exit = True
            thread.join(10)
            assert not thread.is_alive()


@pytest.fixture
def host():
    """Serves a model on a free loopback port for the length of a test."""
    with ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(_hosted(model, **options))


@pytest.fixture(scope="module")
def hosted(model):
    with _hosted(model) as running:
        yield running


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 10
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait
