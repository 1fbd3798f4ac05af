import re
import signal

import pytest
import typer
from assistants import speak, write_assistant
from tiny_models import write_tiny_checkpoint
from typer.testing import CliRunner

import edgespec
from edgespec.cli.chat import chat
from edgespec.cli.flags import with_flags
from edgespec.errors import UsageError
from edgespec.export.calibrate import calibration


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGESPEC_CACHE", str(folder / "cache"))
        patch.setattr(calibration, "_MAX_SAMPLES", 32)  # for speed
        yield write_tiny_checkpoint(folder / "tiny")


def converse(checkpoint, typed, *flags):
    app = typer.Typer()
    app.command()(with_flags(chat))
    arguments = [str(checkpoint), "--max-tokens", "8", *flags]
    return CliRunner().invoke(app, arguments, input=typed, catch_exceptions=False)


def test_turns_build_on_each_other_until_new_or_exit(checkpoint):
    messages, answers = [{"role": "system", "content": "Be brief."}], []
    with edgespec.load(checkpoint) as model:
        for question in ("one", "two"):
            messages.append({"role": "user", "content": question})
            answers.append(model.generate(messages, max_tokens=8).text)
            messages.append({"role": "assistant", "content": answers[-1]})
    shown = converse(checkpoint, "one\n\ntwo\r\n/new\none\n/exit\nthree\n", "--system", "Be brief.")
    assert shown.stdout_bytes.decode() == "".join(f"{text}\n" for text in [*answers, answers[0]])
    assert shown.stderr.count("cached") == 2


def test_old_turns_make_room_in_a_full_context(checkpoint):
    shown = converse(checkpoint, "question\n" * 12, "--context", "128")
    lengths = [int(length) for length in re.findall(r"prompt of (\d+)", shown.stderr)]
    assert len(lengths) == 12
    assert max(lengths) <= 96
    assert "the context is full" in shown.stderr


def test_an_interrupt_stops_the_answer_and_not_the_chat(checkpoint, monkeypatch):
    stream, reasons = edgespec.Model.stream, []

    def interrupted(*arguments, **keywords):
        for chunk in stream(*arguments, **keywords):
            if chunk.result:
                reasons.append(chunk.result.finish_reason)
            elif not reasons:
                signal.raise_signal(signal.SIGINT)
            yield chunk

    edgespec.load(checkpoint).close()  # a first export would generate too
    monkeypatch.setattr(edgespec.Model, "stream", interrupted)
    assert converse(checkpoint, "one\ntwo\n", "--speculate", "off").exit_code == 0
    assert reasons == ["cancelled", "length"]


def test_a_piped_line_that_cannot_fit_is_an_error(checkpoint):
    with pytest.raises(UsageError, match="512"):
        converse(checkpoint, "q" * 600)


def test_a_thought_goes_to_stderr_and_stays_out_of_the_conversation(tmp_path, monkeypatch):
    with edgespec.load(folder := write_assistant(tmp_path / "model")) as model:
        prompts = speak(monkeypatch, model, "<think>Hm</think>No")
    shown = converse(folder, "one\ntwo\n", "--template-arguments", '{"mood": "calm"}')
    assert shown.stdout == "No\nNo\n" and "Thinking: Hm\n" in shown.stderr
    assert prompts[1].startswith("calm") and "Hm" not in prompts[1]
    converse(folder, "one\n", "--no-thinking")
    assert prompts[2].endswith("</think>")


def test_the_models_advice_counts_where_no_flag_is_given(tmp_path):
    folder = write_tiny_checkpoint(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 3, "top_k": 40}')
    with edgespec.load(folder) as model:
        advised = model.generate("a", max_tokens=8, temperature=3, top_k=40, seed=1).text
        greedy = model.generate("a", max_tokens=8).text
    for flags, text in (((), advised), (("--temperature", "0"), greedy)):
        assert converse(folder, "a\n", "--seed", "1", *flags).stdout_bytes.decode() == f"{text}\n"
    assert advised != greedy


def test_a_grammar_is_read_from_its_file(checkpoint, tmp_path):
    (tmp_path / "yes.gbnf").write_bytes('root ::= "yes"\r\n'.encode("utf-16"))
    assert converse(checkpoint, "a\n", "--grammar", str(tmp_path / "yes.gbnf")).stdout == "yes\n"
