"""The graphs for NPUs, run here on the CPU provider."""

import numpy as np
import onnx
import pytest
from backend_checks import TOKENS, assert_greedy, check_random_trees
from scripted import script
from tiny_models import quick_recipe

import edgespec
from edgespec.backends.onnx.graphs import Graphs
from edgespec.errors import UsageError
from edgespec.export.pipeline import export_bundle
from edgespec.export.recipe import Recipe
from edgespec.runtime.speculate.costs import PassCosts

ROWS = (1, 4, 16)


@pytest.fixture(scope="module")
def bundle(tiny_source, tmp_path_factory):
    source = str(tiny_source)
    recipe = quick_recipe(source, source, weights="f16", fixed_rows=ROWS, fixed_context=90)
    return export_bundle(recipe, tmp_path_factory.mktemp("bundles") / "fixed")


@pytest.fixture
def model(bundle, monkeypatch):
    monkeypatch.setattr(Graphs, "padded_kinds", lambda _: ["fixed"])
    with edgespec.load(bundle.folder, backend="onnx", step_rows=4) as model:
        yield model


@pytest.fixture
def reference(bundle):
    with edgespec.load(bundle.folder) as model:
        yield model


def test_no_size_is_left_free(bundle):
    for stored in (bundle.manifest.target, bundle.manifest.draft):
        files = [name for kind, name in stored.graphs.items() if kind.startswith("fixed")]
        assert len(files) == len(ROWS)
        for name in files:
            graph = onnx.load(bundle.folder / name, load_external_data=False).graph
            for value in (*graph.input, *graph.output):
                assert all(size.dim_value > 0 for size in value.type.tensor_type.shape.dim)


def test_trees_of_any_size_are_padded_or_split(model, reference):
    check_random_trees(model.target, reference.logits, 0.05)


def test_speculation_fits_the_graphs_and_the_context(model, reference):
    plain = model.generate(TOKENS[:20], raw=True, max_tokens=200, speculate="off")
    script(model, TOKENS[:20], plain.tokens, 0.8)
    result = model.generate(TOKENS[:20], raw=True, max_tokens=200)
    assert (model.target.graph, len(result.tokens)) == ("fixed", 70)
    assert result.tokens == plain.tokens and result.stats.accepted > 20
    assert_greedy(reference, TOKENS[:20], result.tokens, 0.05)


def test_steps_have_one_of_the_fixed_sizes(model, bundle):
    with pytest.raises(UsageError, match=r"fixed rows, \[1, 4, 16\]"):
        edgespec.load(bundle.folder, backend="onnx", step_rows=8)


def test_a_pass_is_priced_as_the_graph_that_runs_it():
    costs = PassCosts(ROWS)
    for rows in (1, 3, 9, 2, 16) * 8:
        costs.record(rows, 100, 1 + 0.1 * costs.padded(rows))
    expected = [1.1, *[1.4] * 3, *[2.6] * 12]
    np.testing.assert_allclose(costs.by_rows(100)[:16], expected, rtol=0.08)


def test_bad_shapes_are_refused():
    with pytest.raises(UsageError, match="from 1 to 256"):
        Recipe("any", fixed_rows=(0,))
    with pytest.raises(UsageError, match="needs --fixed-rows"):
        Recipe("any", fixed_context=64)
