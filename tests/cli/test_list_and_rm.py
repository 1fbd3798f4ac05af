"""edgespec list, rm and --version"""

import json
import re

from commands import command
from model_stores import add_to_ollama, private_stores

from edgespec.names import locate


def test_the_version_is_printed():
    status, output, _ = command("--version")
    assert status == 0 and re.fullmatch(r"edgespec \d+\.\d+\S*\n", output)


def test_a_model_is_listed_and_then_removed(tmp_path, monkeypatch):
    with private_stores(tmp_path, monkeypatch) as hub:
        hub.publish("a/b", {"m-Q8_0.gguf": bytes(500)})
        locate("a/b:Q8_0")
        add_to_ollama(tmp_path, "registry.ollama.ai/library/m/1b", ("model", b"GGUF"))
        assert command("list")[1].splitlines() == [
            "a/b:Q8_0        500 B  downloaded GGUF",
            "ollama:m:1b       4 B  Ollama's file (read only)",
        ]
        assert command("rm", "a/b:Q8_0") == (0, "Freed 500 B that was cached for a/b:Q8_0\n", "")
        status, output, log = command("rm", "a/b:Q8_0")
        assert (status, output, log.count("\n")) == (1, "", 1)
        (left,) = json.loads(command("list", "--json")[1])
        assert (left["name"], left["bytes"], left["read_only"]) == ("ollama:m:1b", 4, True)
