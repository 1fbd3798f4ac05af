"""What `run` and `chat` take in and show, at a terminal and through pipes."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from commands import EDGESPEC, command, on_a_terminal
from tiny_models import write_bundle

from edgespec.cli.chat import _fitted

ESCAPES = "\x1b]0;owned\x07\x9b2J\r"


def prompt_lengths(log):
    return [int(length) for length in re.findall(r"prompt of (\d+)", log)]


def test_piped_text_and_the_argument_are_both_used(drafted_bundle, tiny):
    flags = ["--max-tokens", 12, "--system", "Be brief."]
    _, answer, _ = command("run", drafted_bundle, "Sum it up", *flags, stdin=b"It rained.\r\n")
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "It rained.\n\nSum it up"},
    ]
    assert answer == tiny.generate(messages, max_tokens=12).text + "\n"


@pytest.mark.parametrize("name", ["run", "chat"])
def test_an_answer_runs_to_its_end_and_a_cut_is_shown(drafted_bundle, tiny, name):
    whole = tiny.generate("Hi", max_tokens=10_000)
    assert len(whole.tokens) > 256
    _, answer, log = command(name, drafted_bundle, stdin=b"Hi")
    assert answer == whole.text + "\n"
    assert ("context of 512 is full" in log) == (whole.finish_reason == "length")
    assert (
        "cut short: it reached --max-tokens"
        in command(name, drafted_bundle, "--max-tokens", 3, stdin=b"Hi")[2]
    )


def test_escapes_in_an_answer_reach_a_pipe_but_no_terminal(drafted_bundle):
    script = f"""
import dataclasses, os, edgespec, edgespec.cli
os.environ["NO_COLOR"] = "1"
parts = dict.fromkeys(("reasoning", "answer"), {ESCAPES!r})
stream = edgespec.Model.stream
def escaping(*a, **k):
    return (dataclasses.replace(chunk, **parts) for chunk in stream(*a, **k))
edgespec.Model.stream = escaping
edgespec.cli.main()
"""
    program = [sys.executable, "-P", "-c", script, "run", drafted_bundle, "Hi", "--max-tokens", "1"]
    with on_a_terminal(*program) as terminal:
        screen = terminal.wait_for()
    assert screen.count("␛]0;owned") == 2 and not set(screen) & set("\x1b\x07\x9b")
    piped = subprocess.run(
        program, input=b"", capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert piped.stdout.decode() == ESCAPES + "\n"


def test_escapes_in_a_templates_error_reach_no_terminal(tiny_source, tmp_path):
    source = shutil.copytree(tiny_source, tmp_path / "model")
    (source / "chat_template.jinja").write_text(f"{{{{ raise_exception('{ESCAPES}') }}}}")
    with on_a_terminal(
        *EDGESPEC, "run", write_bundle(source, tmp_path / "out").folder, "Hi"
    ) as terminal:
        screen = terminal.wait_for()
    assert "owned" in screen and not set(screen) & set("\x1b\x07\x9b")


@pytest.mark.parametrize("pasted", ["one\rtwo\rthree\r", "\x1b[200~one\ntwo\nthree\x1b[201~\r"])
def test_pasted_lines_are_one_message(drafted_bundle, tiny, pasted):
    with on_a_terminal(*EDGESPEC, "chat", drafted_bundle, "--max-tokens", 1) as terminal:
        terminal.wait_for("> ")
        terminal.type(pasted)
        terminal.wait_for("backend")
        terminal.type("/exit\r")
        assert prompt_lengths(terminal.wait_for()) == [
            len(tiny.codec.encode_prompt("one\ntwo\nthree"))
        ]


def test_commands_never_reach_the_model_and_line_ends_do_not_matter(drafted_bundle):
    def converse(typed):
        _, answers, log = command("chat", drafted_bundle, "--max-tokens", 4, stdin=typed)
        return answers, prompt_lengths(log), log.count("/exit leaves")

    answers, lengths, _ = converse(b"one\n/etc/hosts is what?\n")
    assert len(lengths) == 2
    assert converse(b"\xef\xbb\xbf/help\rone\r/hlep\r\n/etc/hosts is what?\r") == (
        answers,
        lengths,
        2,
    )


def test_a_long_conversation_is_trimmed_in_few_tries(tiny, monkeypatch):
    turns = [{"role": ("user", "assistant")[i % 2], "content": f"turn {i}"} for i in range(1001)]
    encode, tries = tiny.codec.encode_prompt, []
    monkeypatch.setattr(
        tiny.codec, "encode_prompt", lambda *a, **k: tries.append(1) or encode(*a, **k)
    )
    kept = _fitted(tiny, [], turns)
    assert len(tries) < 15
    assert kept == turns[-len(kept) :] and kept[0]["role"] == "user"
    assert len(encode(kept)) <= tiny.context // 2 < len(encode(turns[-len(kept) - 2 :]))
