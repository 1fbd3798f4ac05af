"""What `native` takes: any batch, any source's tensors, layers of any shape, mapped weights."""

import zlib

import numpy as np
import pytest
from tiny_models import quick_recipe, write_bundle, write_tiny_checkpoint

import edgespec
from edgespec import _native
from edgespec.backends.choice import Hardware
from edgespec.backends.contract import Segment
from edgespec.backends.onnx.backend import OnnxBackend
from edgespec.backends.onnx.graphs import Graphs
from edgespec.bundle.architecture import Architecture, Layer, Rotary
from edgespec.bundle.layout import is_optional, tensor_shapes
from edgespec.bundle.manifest import Manifest
from edgespec.bundle.reading import open_bundle, tensors_of
from edgespec.bundle.writing import write_manifest
from edgespec.export.calibrate import float_model
from edgespec.export.calibrate.float_model.operators import normalized
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import copy_text, round_model, write_model
from edgespec.export.pipeline import export_gguf, open_source
from edgespec.runtime.sequence import CachedSequence
from edgespec.sources import Bundled

TOKENS = np.random.default_rng(0).integers(3, 320, 500).tolist()


def chain(sequence, tokens):
    return sequence.segment(tokens, range(-1, len(tokens) - 1), len(tokens))


def logits_of(backend, tokens=TOKENS[:40]):
    return CachedSequence(backend).append(tokens, len(tokens))


@pytest.mark.parametrize("kv", ["f16", "int8", "int4"])
@pytest.mark.parametrize("family", ["qwen2", "gemma3"])
def test_one_wide_pass_gives_each_sequence_the_bits_that_it_gets_alone(tmp_path, family, kv):
    source = write_tiny_checkpoint(tmp_path / "in", family=family)
    with edgespec.load(write_bundle(source, tmp_path / "out", "int4").folder, kv=kv) as model:
        texts, cached = [TOKENS[:330], TOKENS[9:200], TOKENS[::-1][:101]], [30, 0, 100]
        sequences = [CachedSequence(model.target) for _ in texts]
        for sequence, text, length in zip(sequences, texts, cached, strict=True):
            sequence.prefill(text[:length])
        batch = [chain(s, t[len(s.tokens) :]) for s, t in zip(sequences, texts, strict=True)]
        assert sum(len(segment.tokens) for segment in batch) == 492
        for found, text in zip(model.target.run(batch), texts, strict=True):
            assert np.array_equal(found, model.logits(text)[-len(found) :])


def test_a_bad_batch_is_refused_and_changes_nothing(tiny):
    one, other = (CachedSequence(tiny.target) for _ in range(2))
    stranger = CachedSequence(tiny.speculation.draft.backend)
    good = chain(one, [5, 6])
    for bad in (good, chain(stranger, [5]), chain(other, [320]), Segment(other.cache, [5], [0], 1)):
        with pytest.raises(ValueError):
            tiny.target.run([good, bad])
    assert np.array_equal(one.append([5, 6], 2), tiny.logits([5, 6]))


def test_a_checkpoint_runs_with_the_bits_of_its_bundle(tiny_source, tmp_path):
    bundle, hardware = write_bundle(tiny_source, tmp_path, "int4"), Hardware()
    direct = hardware.open_native(round_model(open_checkpoint(tiny_source), "target", "int4"), 64)
    assert np.array_equal(logits_of(direct), logits_of(hardware.open(Bundled(bundle))))


def test_a_gguf_file_runs_as_its_checkpoint_does(tiny_source, tmp_path):
    export_gguf(quick_recipe(tiny_source, weights="f16"), tmp_path / "gguf")
    bundle, hardware = write_bundle(tiny_source, tmp_path / "bundle"), Hardware()
    direct = hardware.open_native(round_model(open_source(tmp_path / "gguf"), "target", "f16"), 64)
    expected = logits_of(hardware.open(Bundled(bundle)))
    np.testing.assert_allclose(logits_of(direct), expected, atol=2e-3)


def test_packed_weights_can_be_mapped_by_any_number_of_threads(drafted_bundle, tmp_path):
    bundle = open_bundle(drafted_bundle)
    tensors = tensors_of(bundle, bundle.manifest.target)
    one, three = (Hardware(threads=threads).open_native(tensors, 64) for threads in (1, 3))
    assert np.array_equal(one.model.packed, three.model.packed)
    one.model.packed.tofile(tmp_path / "packed")
    mapped = _native.Model(one.shape, np.memmap(tmp_path / "packed", mode="r"))
    for name in (name for name, t in tensors.description.tensors.items() if len(t.shape) == 1):
        mapped.set_vector(name, tensors.read(name, slice(None))[0])
    sequence, found = (
        _native.Sequence(mapped, _native.PagePool(), one.pool),
        np.empty((3, 320), np.float32),
    )
    batch = _native.Batch(mapped, three.pool, _native.kernel_sets()[-1])
    batch.forward([(sequence, [5, 6, 7], [-1, 0, 1], found, None, None, [], None, None, 0, None)])
    assert np.array_equal(found, logits_of(one, [5, 6, 7]))
    with pytest.raises(ValueError, match="wrong size"):
        _native.Model(one.shape, one.model.packed[:-64])


class UnevenLayers:
    name = "uneven"
    architecture = Architecture(
        *(64, 96, 4, 2, 16, 320, 512, 1e-5, 0.25),
        layers=(
            Layer(window=8),
            Layer(rotary=1, heads=1, kv_heads=1, head_dim=512, ffn=32, attention_scale=0.04),
            Layer(rotary=None, heads=2, kv_heads=2, head_dim=32, ffn=160),
        ),
        rotaries=tuple(Rotary(tuple(np.geomspace(1, 1e-3, n).tolist())) for n in (8, 256)),
    )
    shapes = tensor_shapes(architecture)
    tensor_names = tuple(name for name in shapes if not is_optional(name))

    def read(self, name, rows=None):
        shape, random = self.shapes[name], np.random.default_rng(zlib.crc32(name.encode()))
        values = random.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float16)
        return values.astype(np.float32)[rows or slice(None)]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory, tiny_source):
    """A bundle, and the float model's stream after each layer."""
    folder, source = tmp_path_factory.mktemp("uneven"), UnevenLayers()
    target = write_model(round_model(source, "target", "f16"), folder)
    write_manifest(folder, Manifest(target, copy_text(open_checkpoint(tiny_source), folder)))
    model, streams = float_model.FloatModel(source, [TOKENS[:40]]), []
    for index in range(3):
        model.advance(index, model.read_layer(index))
        streams.append(model.stream)
    return open_bundle(folder), streams


@pytest.mark.parametrize("graph", [None, "fused", "plain"])
def test_each_layer_has_its_own_shapes(uneven, graph):
    (bundle, streams), source = uneven, UnevenLayers()
    final = normalized(source.architecture, streams[-1]) * source.read("norm")
    backend = Hardware("native").open(Bundled(bundle))
    if graph:
        backend = OnnxBackend(Graphs(bundle, bundle.manifest.target, 1), context=64, graph=graph)
    sequence = CachedSequence(backend)
    found = np.concatenate([sequence.append(TOKENS[:30], 30), sequence.append(TOKENS[30:40], 10)])
    np.testing.assert_allclose(found, final @ source.read("embedding").T, atol=5e-3)
    assert sequence.cache.kv_bytes >= 40 * 2 * 2 * (32 + 512 + 64)


def test_taps_give_the_hidden_states_of_chosen_layers(uneven):
    bundle, streams = uneven
    backend = Hardware().open(Bundled(bundle))
    tapped = Segment(backend.new_cache(), TOKENS[:40], range(-1, 39), 0, taps=[2, 0])
    backend.run([Segment(backend.new_cache(), [9], [-1], 0), tapped])
    np.testing.assert_allclose(tapped.tapped, [streams[2], streams[0]], atol=1e-2)


@pytest.mark.parametrize(
    ("asked", "provider", "kind", "backend"),
    [
        ("auto", None, "bundle", "native"),
        ("auto", "cpu", "checkpoint", "native"),
        ("auto", "cuda", "bundle", "onnx"),
        ("auto", "gpu", "gguf", "gguf"),
        ("auto", None, "optimum", "onnx"),
        ("native", None, "gguf", "native"),
        ("gguf", None, "checkpoint", "gguf"),
    ],
)
def test_the_backend_follows_from_the_request_and_the_kind(asked, provider, kind, backend):
    assert Hardware(asked, provider).choose(kind).backend == backend
