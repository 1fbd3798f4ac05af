import subprocess
import sys

import numpy as np
import pytest
import tiny_models
from backend_checks import TOKENS, feed, path_to

from edgespec.backends.onnx.backend import OnnxBackend
from edgespec.backends.onnx.graphs import Graphs
from edgespec.bundle.manifest import Manifest
from edgespec.bundle.writing import write_manifest
from edgespec.errors import EdgespecError
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import round_model, write_model

CLOSE = {"atol": 2e-4, "rtol": 0}  # float32 sums in another order, on logits of about 10


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gemma 3 has windowed layers and whole ones."""
    return tiny_models.write_tiny_checkpoint(tmp_path_factory.mktemp("gemma3"), family="gemma3")


@pytest.fixture(scope="module")
def bundle(checkpoint, tmp_path_factory):
    return tiny_models.write_bundle(checkpoint, tmp_path_factory.mktemp("bundle"))


@pytest.fixture(params=["fused", "plain"])
def backend(request, bundle):
    return OnnxBackend(Graphs(bundle, bundle.manifest.target, 1), context=512, graph=request.param)


@pytest.fixture(scope="module")
def reference(bundle):
    """The logits of a sequence, run as one cold prompt."""
    cold = OnnxBackend(Graphs(bundle, bundle.manifest.target, 1), context=512)

    def logits(tokens):
        cold.truncate(0)
        return cold.forward(tokens, range(-1, len(tokens) - 1), len(tokens))

    return logits


def test_every_node_of_a_tree_grown_across_calls_sees_only_its_own_path(backend, reference):
    random = np.random.default_rng(1)
    prompt, tokens = TOKENS[:11], TOKENS[11:71]
    parents = [int(random.integers(max(node - 5, -1), node)) for node in range(60)]
    feed(backend, prompt)
    cuts = [slice(0, 1), slice(1, 37), slice(37, 60)]
    logits = np.concatenate([backend.forward(tokens[c], parents[c], len(tokens[c])) for c in cuts])

    assert len(path_to(59, parents)) > tiny_models.WINDOW
    for node in range(60):
        history = prompt + [tokens[step] for step in path_to(node, parents)]
        np.testing.assert_allclose(logits[node], reference(history)[-1], **CLOSE)

    backend.commit(path_to(59, parents))
    assert backend.length == len(history)
    np.testing.assert_allclose(
        backend.forward([5], [-1], 1), reference([*history, 5])[-1:], **CLOSE
    )


def test_a_tree_may_have_far_more_nodes_than_the_context(backend, reference):
    feed(backend, TOKENS[:3])
    parents = [node // 2 - 1 for node in range(1200)]
    logits = backend.forward(TOKENS[:1200], parents, 300)
    for node in (900, 1023, 1024, 1199):
        history = TOKENS[:3] + [TOKENS[step] for step in path_to(node, parents)]
        np.testing.assert_allclose(logits[node - 900], reference(history)[-1], **CLOSE)


def test_the_cache_survives_growing_and_rewinding(backend, reference):
    expected = reference(TOKENS[:512])
    feed(backend, TOKENS[:254])
    for position in range(254, 259):
        logits = backend.forward([TOKENS[position]], [-1], 1)
        backend.commit([0])
        np.testing.assert_allclose(logits[0], expected[position], **CLOSE)
    assert backend.truncate(9999) == 259
    backend.forward([7, 8], [-1, 0], 0)
    assert backend.truncate(20) == 20
    assert backend.kv_bytes == 20 * 3 * 2 * 32 * 4
    logits = backend.forward(TOKENS[20:512], range(-1, 491), 492)
    np.testing.assert_allclose(logits, expected[20:], **CLOSE)


def test_a_refused_call_changes_nothing(backend, reference):
    backend.forward([4, 5], [-1, 0], 0)
    with pytest.raises(ValueError, match="parent"):
        backend.forward([6, 7], [1, 3], 1)
    with pytest.raises(ValueError, match="context"):
        backend.forward(TOKENS[:511], range(1, 512), 1)
    with pytest.raises(EdgespecError, match="0 to 319"):
        backend.forward([320], [1], 1)
    with pytest.raises(ValueError, match="chain"):
        backend.commit([1])
    np.testing.assert_allclose(backend.forward([6], [1], 1), reference([4, 5, 6])[-1:], **CLOSE)
    backend.commit([0, 1, 2])
    backend.close()
    with pytest.raises(EdgespecError, match="closed"):
        backend.forward([4], [-1], 1)


@pytest.mark.parametrize("graph", ["fused", "plain"])
def test_a_trimmed_head_gives_the_chosen_columns(checkpoint, tmp_path, graph):
    whole = tiny_models.write_bundle(checkpoint, tmp_path, "int4").manifest
    ids = [319, 4, 77, 0, 200]
    draft = write_model(
        round_model(open_checkpoint(str(checkpoint)), "draft", "int4", trimmed_ids=ids), tmp_path
    )
    bundle = write_manifest(tmp_path, Manifest(whole.target, whole.text, draft))
    full, trimmed = (
        OnnxBackend(Graphs(bundle, model, 1), context=8, graph=graph).forward([9, 8], [-1, 0], 2)
        for model in (whole.target, draft)
    )
    np.testing.assert_allclose(trimmed, full[:, ids], **CLOSE)


def test_a_damaged_graph_is_named(checkpoint, tmp_path):
    bundle = tiny_models.write_bundle(checkpoint, tmp_path)
    (tmp_path / "target.fused.onnx").write_bytes(b"not a graph")
    with pytest.raises(EdgespecError, match=r"cannot load .*target\.fused\.onnx"):
        OnnxBackend(Graphs(bundle, bundle.manifest.target, 1), context=8)


def test_running_imports_nothing_that_only_export_needs(bundle):
    script = f"""
import pathlib, sys
from edgespec.bundle.reading import open_bundle
from edgespec.backends.onnx.backend import OnnxBackend
from edgespec.backends.onnx.graphs import Graphs
bundle = open_bundle(pathlib.Path({str(bundle.folder)!r}))
OnnxBackend(Graphs(bundle, bundle.manifest.target, 1), context=8).forward([3], [-1], 1)
print(sorted({{"onnx", "onnx_ir", "torch", "transformers"}} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[]\n", "")
