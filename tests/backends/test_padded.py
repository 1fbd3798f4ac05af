"""The providers' backend and each of its graphs, run here on the CPU provider."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tiny_models
from backend_checks import TOKENS, check_exact_speculation, check_random_trees
from safetensors.numpy import load_file, save_file
from scripted import script

import edgespec
from edgespec.backends.contract import Segment
from edgespec.backends.onnx import blocks, device, opening, providers
from edgespec.backends.onnx.backend import OnnxBackend
from edgespec.backends.onnx.graphs import Graphs
from edgespec.backends.onnx.padded import PaddedBackend, Shapes
from edgespec.errors import EdgespecError
from edgespec.runtime.sequence import CachedSequence

KINDS = [
    "chain-f32",
    "chain-f16",
    "scatter-f16",
    "plain-f16",
    "dense-f16",
    "plain",
    "replayed",
    "swapped",
]


def write(folder, family="gemma3", **settings):
    checkpoint = tiny_models.write_tiny_checkpoint(folder / "in", family=family, **settings)
    return tiny_models.write_bundle(checkpoint, folder / "bundle")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write(tmp_path_factory.mktemp("padded"))


def use(kind, monkeypatch):
    """A replay binds its buffers once, which the CPU provider can do too."""
    changes = {"graphs": (kind,)}
    if kind == "replayed":
        changes = {"graphs": ("chain-f16",), "capture_option": "unheeded"}
    if kind == "swapped":
        changes = {"graphs": ("scatter-f16",), "writes_in_place": False}
    monkeypatch.setattr(providers, "CPU", dataclasses.replace(providers.CPU, **changes))
    monkeypatch.setattr(device, "FIRST_CAPACITY", 64)
    monkeypatch.setattr(blocks, "CAPACITY_STEP", 64)


@pytest.fixture(params=KINDS)
def model(request, bundle, monkeypatch):
    use(request.param, monkeypatch)
    with edgespec.load(bundle.folder, backend="onnx", step_rows=8) as model:
        assert model.target.graph == providers.CPU.graphs[0]
        yield model


def test_branches_and_rewinds_give_the_usual_logits(model, bundle):
    with edgespec.load(bundle.folder) as reference:
        check_random_trees(model.target, reference.logits, 0.2, rounds=3)
        found, expected = (each.logits(TOKENS[:300]) for each in (model, reference))
    assert (found - expected).std(axis=1).max() < 0.01 * expected.std()


def test_speculation_changes_no_bit_while_the_cache_grows_and_shrinks(model):
    check_exact_speculation(model, max_tokens=56)


def test_an_earlier_answer_changes_no_bit_of_the_next(model):
    first = model.generate(TOKENS[:70], raw=True, max_tokens=20)
    prompt, settings = (
        [*TOKENS[:70], *first.tokens, 5],
        {"raw": True, "max_tokens": 4, "logprobs": 2},
    )
    warm = model.generate(prompt, **settings)
    model.reset()
    assert warm.stats.cached_tokens == 64
    assert warm.logprobs == model.generate(prompt, **settings).logprobs


def test_a_draft_runs_in_blocks_too(drafted_bundle):
    with edgespec.load(drafted_bundle, backend="onnx", step_rows=4) as model:
        plain = model.generate(TOKENS[:9], raw=True, max_tokens=30, speculate="off")
        script(model, [], [], 0)
        fast = model.generate(TOKENS[:9], raw=True, max_tokens=30, speculate="draft")
    assert fast.tokens == plain.tokens and fast.stats.accepted > 5


def test_where_padding_changes_the_bits_auto_does_not_speculate(bundle, monkeypatch):
    run = blocks.HostBlocks.run

    def leaking(self, tokens, start, outputs):
        run(self, tokens, start, outputs)
        self._logits = self._logits + np.float32(1e-5 * np.count_nonzero(tokens))

    use("plain", monkeypatch)
    monkeypatch.setattr(blocks.HostBlocks, "run", leaking)
    with edgespec.load(bundle.folder, backend="onnx", step_rows=8) as model:
        tokens = model.generate(TOKENS[:20], raw=True, max_tokens=12).tokens
        script(model, TOKENS[:20], tokens, 1)
        assert not model.generate(TOKENS[:20], raw=True, max_tokens=12).stats.drafted
        assert model.generate(
            TOKENS[:20], raw=True, max_tokens=12, speculate="suffix"
        ).stats.drafted


@pytest.mark.parametrize(("a_row", "best"), [(0, 16), (0.02, 4), (0.5, 1)])
def test_a_step_has_the_rows_that_repay_their_time(bundle, monkeypatch, a_row, best):
    monkeypatch.setattr(opening, "step_seconds", lambda backend: 1 + a_row * backend.step_rows**1.2)
    graphs = Graphs(bundle, bundle.manifest.target, 1)
    assert opening.open_padded(graphs, 64, afresh=True)[0].step_rows == best


def count_copies(monkeypatch):
    """Every way in which ONNX Runtime's Python interface moves an array to or from a device."""
    moved = []

    def counted(owner, name, size):
        original = getattr(owner, name)

        def wrapper(*arguments):
            moved.append(size(*arguments))
            return original(*arguments)

        monkeypatch.setattr(owner, name, wrapper)

    counted(onnxruntime.IOBinding, "bind_cpu_input", lambda _, name, array: array.nbytes)
    counted(onnxruntime.OrtValue, "update_inplace", lambda _, array: array.nbytes)
    counted(onnxruntime.OrtValue, "ortvalue_from_numpy", lambda array, *_: array.nbytes)
    counted(onnxruntime.OrtValue, "numpy", lambda value: value.tensor_size_in_bytes())
    monkeypatch.delattr(onnxruntime.capi.onnxruntime_inference_collection.Session, "run")
    monkeypatch.delattr(onnxruntime.IOBinding, "copy_outputs_to_cpu")
    return moved


@pytest.mark.parametrize("kind", ["chain-f32", "swapped", "replayed"])
def test_a_steps_copies_do_not_grow_with_context_or_vocabulary(kind, bundle, tmp_path, monkeypatch):
    use(kind, monkeypatch)
    moved, sizes = count_copies(monkeypatch), set()
    for each in (bundle, write(tmp_path, vocab_size=4096)):
        with edgespec.load(each.folder, backend="onnx", step_rows=8) as model:
            for length in (10, 400):
                for sampling in ({"logprobs": 5}, {"temperature": 1, "top_k": 40, "seed": 1}):
                    chunks = model.stream(TOKENS[:length], raw=True, speculate="off", **sampling)
                    next(chunks), next(chunks), moved.clear(), next(chunks)
                    sizes.add(sum(moved))
                    chunks.close()
    (size,) = sizes
    assert 8 * 64 * 8 < size < 8 * 64 * 8 + 256


def test_the_cache_is_float16_and_written_in_place(bundle):
    backend = PaddedBackend(
        Graphs(bundle, bundle.manifest.target, 1), Shapes("chain-f16", 4, 16), 64
    )
    (sequence := CachedSequence(backend)).append(TOKENS[:5], 0)
    cache = backend._line.blocks._caches[0]
    assert not cache.numpy()[:, :, 16:].any()
    sequence.append(TOKENS[5:20], 0)
    assert cache.numpy()[:, :, 16:20].all() and backend.kv_bytes == 20 * 3 * 2 * 32 * 2


def test_a_shortlist_has_the_rows_likeliest_tokens_even_after_a_further_pass(bundle):
    backend = PaddedBackend(
        Graphs(bundle, bundle.manifest.target, 1), Shapes("chain-f32", 4, 16), 64
    )
    expected = backend.forward(TOKENS[:7], range(-1, 6), 7)
    (rows,) = backend.run_to_choose([Segment(backend.new_cache(), TOKENS[:7], range(-1, 6), 7)])
    for row, logits in zip(rows, expected, strict=True):
        assert np.array_equal(row.whole(), logits)
        assert row.tokens.tolist() == np.argsort(-logits)[:64].tolist()


@pytest.mark.parametrize("kind", ["chain-f16", "scatter-f16", "plain-f16"])
def test_gemmas_stream_may_outgrow_float16(kind, tmp_path):
    path = tiny_models.write_tiny_checkpoint(tmp_path, family="gemma3") / "model.safetensors"
    weights = {name: value.copy() for name, value in load_file(path).items()}
    for part in ("feedforward", "attention"):
        weights[f"model.layers.0.post_{part}_layernorm.weight"][:] = 40_000
    save_file(weights, path)
    large = tiny_models.write_bundle(tmp_path, tmp_path / "bundle")
    graphs, line = Graphs(large, large.manifest.target, 1), (TOKENS[:16], range(-1, 15), 16)
    expected = OnnxBackend(graphs, 64).forward(*line)
    found = PaddedBackend(graphs, Shapes(kind, 16, 16), 64).forward(*line)
    assert (found - expected).std() < 0.02 * expected.std()


def test_a_released_bundle_speculates_exactly_with_its_plain_graph(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "bundle-v2.zip", tmp_path)
    with edgespec.load(tmp_path / "bundle", backend="onnx", step_rows=4) as model:
        assert model.target.graph == "plain"
        check_exact_speculation(model)
        with pytest.raises(EdgespecError, match="cannot skip layers in padded steps"):
            model.generate("Hi", early_exit="lora-drop")
