"""Whole evaluations of tiny models."""

import dataclasses
import io
import json
import os
import re
import sys

import numpy as np
import pytest
import typer
from tiny_models import write_bundle, write_tiny_checkpoint
from typer.testing import CliRunner

import edgespec
from edgespec.backends.contract import SingleSequence
from edgespec.cli.eval import evaluate
from edgespec.cli.flags import with_flags
from edgespec.errors import EdgespecError, UsageError
from edgespec.loading import Loading
from edgespec.prompts import Prompt
from edgespec.report.quality import recording
from edgespec.report.quality.cases import Case, prompt_cases
from edgespec.report.quality.divergence import answer_logits, compare, prompt_logits
from edgespec.report.quality.evaluation import Plan, run_evaluation
from edgespec.report.quality.llama_quants import parse_quantisations
from edgespec.report.quality.recall import recall_cases
from edgespec.report.quality.store import Store, write_logits
from edgespec.report.render.quality import render_page
from edgespec.runtime.sequence import CachedSequence
from edgespec.text.codec import TextCodec


def asks(text, **fields):
    return Prompt(({"role": "user", "content": text},), **fields)


PROMPTS = [
    asks("Add two and two, and say how you did it, step by step.", reference="4"),
    asks("Sum up: it rained all week.", category="summarization"),
    Prompt(text="The sea is wide, and the boat that we have is not one to be proud of."),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quality") / "original"
    return write_tiny_checkpoint(folder, head_dim=32, max_position_embeddings=1024)


@pytest.fixture(scope="module")
def bundles(source):
    return {p: write_bundle(source, source.parent / p, p) for p in ("f16", "int8", "int4")}


@pytest.fixture
def run(source, bundles):
    def run(precision, kv="f16", backend="auto", **changes):
        loading = Loading(str(bundles[precision].folder), backend=backend, threads=1, kv=kv)
        plan = Plan(loading, PROMPTS, str(source), max_tokens=12, recall_tokens=0)
        return run_evaluation(dataclasses.replace(plan, **changes))

    return run


def test_the_float_model_matches_itself(run):
    report = run("f16", recall_tokens=500)
    kinds = report.model.divergence
    assert list(kinds) == ["all", "prompts", "answers", "long text", "recall answers"]
    for found in kinds.values():
        assert found.kl.value < 1e-5
        assert found.agreement.value == 1
        assert found.perplexity == pytest.approx(found.reference_perplexity, rel=2e-3)
    assert kinds["all"].tokens - kinds["prompts"].tokens == kinds["answers"].tokens == 24
    assert [task.prompts for task in report.tasks] == [1, 1, 8]
    assert all(task.model == task.reference for task in report.tasks)
    assert report.model.kv_bytes_per_token == report.reference.kv_bytes_per_token > 0


def test_fewer_bits_diverge_more(run):
    eight, four = run("int8").model, run("int4").model
    assert 0 < eight.divergence["all"].kl.high < four.divergence["all"].kl.low
    assert four.weight_bytes_per_token < eight.weight_bytes_per_token


def test_a_small_cache_shows_in_the_long_text(run):
    report = run("f16", kv="int4", recall_tokens=500)
    assert report.model.divergence["long text"].kl.value > 1e-4
    assert report.model.kv_bytes_per_token < report.reference.kv_bytes_per_token


def test_zipcache_shows_only_in_answers(run):
    kinds = run("f16", kv="zipcache", recall_tokens=500).model.divergence
    assert kinds["long text"].kl.value < kinds["recall answers"].kl.value / 10


def test_onnx_is_judged_by_the_same_reference(run):
    assert run("f16", backend="onnx").model.divergence["all"].kl.value < 1e-3


def test_perplexity_matches_the_models_own_logits(run, bundles):
    with edgespec.load(bundles["int4"].folder, threads=1, kv="f16") as model:
        tokens = model.codec.encode_prompt(PROMPTS[2].text, raw=True)
        logits = model.logits(tokens[:-1]).astype(np.float64)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[range(len(logits)), tokens[1:]]
    report = run("int4", prompts=PROMPTS[2:])
    assert list(report.model.divergence) == ["all", "prompts"]
    assert report.model.divergence["all"].perplexity == pytest.approx(np.exp(losses.mean()), 1e-4)


def test_the_reference_runs_only_what_is_missing(run, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path))
    first = run("int4")
    with monkeypatch.context() as patch:
        patch.setattr(recording, "Model", None)
        assert run("int4") == first
    files = sorted((tmp_path / "eval").iterdir())
    inodes = [file.stat().st_ino for file in files]
    files[0].write_bytes(files[0].read_bytes()[640:])
    assert run("int4") == first
    kept = [file.stat().st_ino == inode for file, inode in zip(files, inodes, strict=True)]
    assert kept == [False, True, True]


def test_another_reference_is_not_served_from_the_store(run, bundles):
    assert run("int4").model.divergence["all"].kl.value > 1e-3
    itself = run("int4", reference=str(bundles["int4"].folder))
    assert itself.model.divergence["all"].kl.value < 1e-5


def test_the_reference_borrows_the_draft(drafted_bundle, tiny_source):
    loading = Loading(str(drafted_bundle), threads=1)
    report = run_evaluation(Plan(loading, PROMPTS, str(tiny_source), 12, 0))
    assert report.model.divergence["answers"].tokens == 24


def test_pruning_keeps_the_latest(bundles, tmp_path):
    for age in range(3):
        (tmp_path / f"{age}.logits").write_bytes(bytes(10))
        os.utime(tmp_path / f"{age}.logits", (100 - age, 100 - age))
    Store(tmp_path, bundles["f16"], "native").prune(25)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["0", "1"]


def test_storing_in_float16_hardly_moves_kl():
    random, file = np.random.default_rng(0), io.BytesIO()
    exact = 30 + 3 * random.standard_normal((16, 49_152), np.float32)
    model = exact + 0.1 * random.standard_normal(exact.shape, np.float32)
    write_logits(file, exact)
    stored = np.frombuffer(file.getvalue(), "<f2").reshape(exact.shape).astype(np.float32)
    true_kl, kl = (compare(each, model, [0] * 16)[:, 0].mean() for each in (exact, stored))
    assert kl == pytest.approx(true_kl, rel=2e-3)


def test_the_prompt_ends_before_the_answer_runs():
    class Backend(SingleSequence):
        def _forward(self, segment):
            events.extend(tokens := segment.tokens)
            return np.float32(tokens)[len(tokens) - segment.outputs :, None]

        def commit(self, path):
            pass

        _vocabulary, close, kv_bytes, length = 10, None, None, None

        def truncate(self, length):
            return 0  # as ZipCache does

        def end_prompt(self):
            events.append("end")

    events, reader = [], CachedSequence(Backend())
    case = Case([1, 2, 3, 4, 5, 6], range(2, 4), 3, "any")
    rows = [*prompt_logits(reader, case), *answer_logits(reader, [7, 8, 9])]
    assert events == [1, 2, 3, 4, 5, 6, "end", 7, 8]
    assert np.concatenate(rows).ravel().tolist() == [2, 3, 6, 7, 8]


def test_the_template_is_not_scored(bundles):
    codec = TextCodec.from_bundle(bundles["f16"])
    (case,) = prompt_cases([asks("Add it up")], codec, 100, 5)
    assert codec.tokenizer.decode([case.prompt[i] for i in case.scored]) == "Add it up"


def test_recall_hides_each_code_at_its_own_depth(bundles):
    codec = TextCodec.from_bundle(bundles["f16"])
    cases = recall_cases(codec, 4096, None)
    assert cases == recall_cases(codec, 4096, 2048)
    for index, case in enumerate(cases):
        text = codec.tokenizer.decode(case.prompt)
        lock = re.search(r"the (\w+)\?", text)[1]
        depth = text.index(f"{lock} is {case.expected}.") / len(text)
        assert depth == pytest.approx((index + 0.5) / len(cases), abs=0.06)
        assert 1980 < len(case.prompt) <= 2048
        assert case.prompt[:1950] == cases[0].prompt[:1950]
    assert recall_cases(codec, 64, None) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reference": None}, "cannot find the checkpoint original.*pass --reference"),
        ({"recall_tokens": 20}, "must be 0, or at least"),
        ({"recall_tokens": 1000}, "do not fit a context of 1024"),
        ({"prompts": [asks("x" * 2000)]}, "prompt 1 has 20"),
        ({"prompts": [Prompt(text="x")]}, "too short"),
    ],
)
def test_bad_input_is_refused_before_any_work(run, changes, message, monkeypatch, tmp_path):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path))
    with pytest.raises(EdgespecError, match=message):
        run("int4", **changes)
    assert {path.name for path in tmp_path.iterdir()} <= {"digests"}


def test_a_reference_with_other_tokens_is_refused(run, tmp_path):
    with pytest.raises(EdgespecError, match="333 tokens, not 320"):
        run("int4", reference=str(write_tiny_checkpoint(tmp_path / "wide", family="qwen2")))
    file = write_tiny_checkpoint(tmp_path / "swapped") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["X"], ids["Y"] = ids["Y"], ids["X"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(EdgespecError, match="tokenizers differ"):
        run("int4", reference=str(file.parent))


@pytest.mark.parametrize("text", ["vllm:Q4_0", "llama.cpp:Q9", "llama.cpp:Q4_0/q3"])
def test_unknown_quantisations_are_refused(text):
    with pytest.raises(UsageError):
        parse_quantisations(text)


def test_llama_cpp_alone_names_the_usual_files():
    named = [each.weights for each in parse_quantisations("llama.cpp,llama.cpp:q4_0")]
    assert named == ["Q4_0", "IQ4_XS", "Q4_K_M", "Q5_K_M"]


def test_llama_cpp_reads_the_same_tokens(run):
    pytest.importorskip("llama_cpp")
    against = parse_quantisations("llama.cpp:F16,llama.cpp:F16/q4_0,llama.cpp:Q4_0")
    report = run("int4", against=against)
    exact, small_cache, four = (peer.divergence["all"] for peer in report.peers)
    assert exact.tokens == report.model.divergence["all"].tokens
    assert exact.kl.value < 1e-3 < min(small_cache.kl.value, four.kl.value)
    assert [peer.kv_bytes_per_token for peer in report.peers] == [512, 144, 512]
    assert report.peers[2].weight_bytes < report.peers[2].file_bytes < report.peers[0].file_bytes

    on_native = [peer.divergence_on_native.get("all") for peer in report.peers]
    assert on_native[0].kl.value < 1e-5 and on_native[1] is None
    assert on_native[2].kl.value == pytest.approx(four.kl.value, rel=0.2)
    page = render_page(report)
    assert "llama.cpp:Q4_0 on native" in page
    assert re.findall(r'class="label"[^>]*>([^<]+)', page) == ["Q4_0", "F16"]  # by size
    assert "<svg" not in render_page(dataclasses.replace(report, peers=[]))


def test_the_command_writes_json_and_reports_an_absent_peer(source, bundles, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    monkeypatch.chdir(source.parent)  # where the recorded source is found by its name
    prompts, output, app = tmp_path / "rows.jsonl", tmp_path / "report.json", typer.Typer()
    prompts.write_text('{"prompt": "Add 2 and 2.", "reference": 4, "category": "[/red]"}')
    app.command()(with_flags(evaluate))
    flags = {"prompts": prompts, "json": output, "against": "llama.cpp:Q4_0", "threads": 1}
    flags |= {"max-tokens": 4, "recall-tokens": 0}
    arguments = [str(bundles["int4"].folder), *(f"--{k}={v}" for k, v in flags.items())]
    shown = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    report = json.loads(output.read_text())
    assert "[/red]" in shown
    assert "absent: llama-cpp-python is not installed" in shown
    assert f"{report['model']['divergence']['all']['kl']['value']:.4f}" in shown
    assert report["version"] == 1
