import functools
import json
import logging
import shutil

import numpy as np
import pytest
from backend_checks import TOKENS, assert_greedy, check_random_trees, check_speculation, feed
from commands import command
from scripted import make_speculation_cheap
from tiny_models import write_bundle

import edgespec
from edgespec.backends.choice import Hardware
from edgespec.backends.llamacpp.context import REPACKED_ROWS
from edgespec.errors import EdgespecError, UsageError
from edgespec.gguf.source import GgufFile

pytestmark = pytest.mark.usefixtures("llama")

load = functools.partial(edgespec.load, backend="gguf")

FLOAT16_NOISE = 0.15  # on logits of about 10


@pytest.fixture(scope="module")
def reference(source, tmp_path_factory):
    with edgespec.load(write_bundle(source, tmp_path_factory.mktemp("float")).folder) as model:
        yield model


@pytest.fixture
def model(float_file):
    with load(float_file, threads=1) as model:
        yield model


@pytest.mark.parametrize("row_counts", [(), REPACKED_ROWS])
def test_each_node_of_a_tree_sees_only_its_own_path(model, reference, row_counts):
    model.target._llama.row_counts = row_counts
    check_random_trees(model.target, reference.logits, FLOAT16_NOISE, rounds=30)


def test_the_cache_survives_growing_on_any_branch(model, reference):
    backend, expected = model.target, reference.logits(TOKENS[:2200])
    feed(backend, TOKENS[:850])
    for start in range(850, 2200, 50):
        found = backend.forward([7, *TOKENS[start : start + 50]], [-1, -1, *range(1, 50)], 50)
        backend.commit(range(1, 51))
        np.testing.assert_allclose(found, expected[start : start + 50], atol=2 * FLOAT16_NOISE)


def test_speculation_changes_no_token(model, reference):
    check_speculation(model, reference, FLOAT16_NOISE)


def test_an_answer_fills_the_context_exactly(float_file):
    with make_speculation_cheap(load(float_file, context=40)) as model:
        result = model.generate(
            TOKENS[:10] * 2, raw=True, max_tokens=99, speculate="suffix,recycle"
        )
        assert len(result.tokens) == 20


def test_text_is_read_and_written_as_by_the_bundle(model, reference):
    text = "Tell me  about the 東京 rain 👍"
    assert model.codec.encode_prompt(text) == reference.codec.encode_prompt(text)
    result = model.generate(text, max_tokens=30)
    assert result.text == reference.codec.tokenizer.decode(result.tokens)
    schema = {"enum": ["rain", "snow"]}
    assert json.loads(model.generate(text, json_schema=schema).text) in schema["enum"]


def test_a_quantised_cache_is_smaller_and_close(float_file, reference):
    expected, sizes = reference.logits(TOKENS[:100]), []
    for kv, tolerance in (("f16", 0.01), ("int8", 0.03), ("int4", 0.3)):
        with load(float_file, kv=kv) as model:
            assert (model.logits(TOKENS[:100]) - expected).std() < tolerance * expected.std()
            sizes.append(model.scheduler.idle_sequence().cache.kv_bytes)
    assert sizes[2] < 0.6 * sizes[1] and sizes[1] < 0.6 * sizes[0]


def test_the_trimmed_draft_gives_the_whole_heads_columns(exported):
    target = GgufFile(exported / "target.gguf")
    trimmed, whole = (
        Hardware("gguf", threads=1).open(each, 64).forward(TOKENS[:9], range(-1, 8), 9)
        for each in (target.draft, GgufFile(exported / "draft.gguf"))
    )
    np.testing.assert_allclose(trimmed, whole[:, target.tables.ranking[:200]], atol=1e-3)


def test_the_exported_draft_guesses_right(exported):
    with make_speculation_cheap(load(exported)) as model:
        result = model.generate(TOKENS[:9], raw=True, max_tokens=60, speculate="draft")
        assert result.stats.accepted > 20
        assert_greedy(model, TOKENS[:9], result.tokens, 0.5)


@pytest.mark.parametrize("gguf_is_target", [True, False])
def test_a_gguf_file_and_a_bundle_draft_for_each_other(float_file, reference, gguf_is_target):
    pair, backend = [float_file, reference.source.location], "gguf" if gguf_is_target else "auto"
    with make_speculation_cheap(
        edgespec.load(*pair[:: 1 if gguf_is_target else -1], backend=backend)
    ) as model:
        result = model.generate(TOKENS[:9], raw=True, max_tokens=40, speculate="draft")
    assert result.stats.accepted > 20
    assert_greedy(reference, TOKENS[:9], result.tokens, FLOAT16_NOISE)


def test_a_target_copied_alone_still_runs(exported, tmp_path, caplog):
    path = shutil.copy(exported / "target.gguf", tmp_path)
    with caplog.at_level(logging.WARNING, "edgespec"), load(path) as model:
        assert len(model.generate("Hi", max_tokens=5).tokens) == 5
    assert "draft.gguf is missing" in caplog.text


def test_what_it_cannot_do_is_said(model, llama, float_file, exported, drafted_bundle):
    with pytest.raises(EdgespecError, match="run that on the native or onnx backend"):
        model.generate("Hi", early_exit="skipdecode")
    with pytest.raises(UsageError, match="not zipcache"):
        load(float_file, kv="zipcache")
    with pytest.raises(UsageError, match="cpu, gpu or gpu:layers=N"):
        load(float_file, provider="qnn")
    with pytest.raises(UsageError, match="name its folder"):
        load(exported / "draft-trimmed.gguf")
    with pytest.raises(UsageError, match="--format gguf"):
        load(drafted_bundle, backend="gguf")
    if not llama.llama_supports_gpu_offload():
        with pytest.raises(EdgespecError, match="built for it"):
            load(float_file, provider="gpu")


def test_layers_are_offloaded_as_asked(llama, float_file, monkeypatch):
    asked, real = [], llama.llama_model_load_from_file

    def recording(path, parameters):
        asked.append(parameters.n_gpu_layers)
        return real(path, parameters)

    monkeypatch.setattr(llama, "llama_supports_gpu_offload", lambda: True)
    monkeypatch.setattr(llama, "llama_model_load_from_file", recording)
    for provider, layers in ((None, 0), ("gpu", -1), ("gpu:layers=1", 1)):
        load(float_file, provider=provider).close()
        assert asked[-1] == layers


def test_a_header_that_makes_llama_cpp_abort_is_an_error(llama, float_file, tmp_path):
    whole = float_file.read_bytes()
    place = whole.index(b"rms_epsilon") + len("rms_epsilon") + 4
    (tmp_path / "model.gguf").write_bytes(
        whole[:place] + np.float32(-1).tobytes() + whole[place + 4 :]
    )
    status, _, log = command("run", tmp_path / "model.gguf", "Hi")
    assert status == 1 and "llama.cpp crashes on it" in log
