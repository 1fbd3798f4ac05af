import dataclasses
import json
import logging
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import tiny_models
from backend_checks import TOKENS, assert_greedy, check_exact_speculation, check_speculation
from safetensors.numpy import load_file, save_file
from scripted import make_speculation_cheap
from tiny_models import quick_recipe

import edgespec
from edgespec.backends.onnx.agreement import check_agreement, probe
from edgespec.backends.onnx.backend import OnnxBackend
from edgespec.backends.onnx.graphs import Graphs
from edgespec.backends.onnx.opening import open_padded
from edgespec.backends.onnx.providers import CPU, available_providers, find_provider
from edgespec.errors import EdgespecError, UsageError
from edgespec.export.pipeline import export_bundle
from edgespec.runtime.sequence import CachedSequence

NEAR_TIE = 0.4  # of logits of about 10, where the CPU rounds its activations to 8 bits


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    checkpoint = tiny_models.write_tiny_checkpoint(tmp_path_factory.mktemp("in"), family="gemma3")
    return tiny_models.write_bundle(checkpoint, tmp_path_factory.mktemp("bundle"), "int4")


def load(bundle, provider=None):
    graphs = Graphs(bundle, bundle.manifest.target, 1, find_provider(provider))
    return open_padded(graphs, 512, 8)[0] if provider else OnnxBackend(graphs, 512, "plain")


def test_names_and_options():
    assert find_provider("CPU") == find_provider("CPUExecutionProvider") == CPU
    assert find_provider("cpu:a=1,b=x") == dataclasses.replace(CPU, options={"a": "1", "b": "x"})
    with pytest.raises(UsageError, match="option=value"):
        find_provider("cpu:a")
    with pytest.raises(UsageError, match="'tpu'; choose from cpu, cuda"):
        find_provider("tpu")


def test_an_absent_provider_says_what_to_install(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU.name])
    with pytest.raises(EdgespecError, match=r"needs onnxruntime-gpu\[cuda,cudnn]\. Installed: cpu"):
        find_provider("cuda")


@pytest.mark.skipif(
    "AzureExecutionProvider" not in onnxruntime.get_available_providers(),
    reason="needs a provider that has no operators",
)
def test_a_provider_that_takes_no_work_is_refused(bundle):
    with pytest.raises(EdgespecError, match="took 0%"):
        load(bundle, provider="AzureExecutionProvider")


def test_a_backend_that_reads_a_tree_as_a_chain_is_refused(bundle, monkeypatch):
    reference, suspect = load(bundle), load(bundle)
    check_agreement(probe(suspect, 320), probe(reference, 320), "suspect")
    assert suspect.length == 0

    forward, commit = suspect.forward, suspect.commit
    monkeypatch.setattr(suspect, "forward", lambda t, _, n: forward(t, range(-1, len(t) - 1), n))
    monkeypatch.setattr(suspect, "commit", lambda path: commit(range(len(path))))
    with pytest.raises(EdgespecError, match="suspect gives wrong logits"):
        check_agreement(probe(suspect, 320), probe(reference, 320), "suspect")


@pytest.fixture(params=["cuda", "openvino", "qnn", "webgpu"])
def provider(request):
    if request.param not in available_providers():
        pytest.skip(f"{request.param} is not installed")
    return request.param


def test_an_installed_provider_bears_an_activation_as_large_as_real_models_have(provider, tmp_path):
    path = tiny_models.write_tiny_checkpoint(tmp_path, family="llama2") / "model.safetensors"
    weights = {name: value.copy() for name, value in load_file(path).items()}
    weights["model.layers.0.self_attn.o_proj.bias"][5] = 30000
    save_file(weights, path)
    outlying = tiny_models.write_bundle(tmp_path, tmp_path / "bundle", "int4")
    assert load(outlying, provider=provider).graph != "plain"  # loading compares it with the CPU


def test_an_installed_provider_takes_the_work_and_agrees_with_the_cpu(bundle, provider):
    backend, reference = load(bundle, provider=provider), load(bundle)
    assert backend.weight_share >= 0.95
    # Far enough for a host's cache to grow, and for an angle in float16 to be wrong.
    for side in (backend, reference):
        CachedSequence(side).prefill([token % 320 for token in range(480)])
    tree = (range(100, 109), [node // 2 - 1 for node in range(9)], 7)
    expected = reference.forward(*tree)
    assert np.std(backend.forward(*tree) - expected) < 0.02 * expected.std()


def test_speculation_changes_no_bit(bundle, provider):
    with edgespec.load(bundle.folder, provider=provider, step_rows=8) as model:
        check_exact_speculation(model, max_tokens=14)


def test_native_decodes_after_its_prefill(bundle, provider):
    with (
        edgespec.load(bundle.folder, prefill_provider=provider) as model,
        edgespec.load(bundle.folder, backend="native") as reference,
    ):
        check_speculation(model, reference, NEAR_TIE, max_tokens=24)


@pytest.mark.parametrize("on_provider", ["provider", "draft_provider"])
def test_target_and_draft_may_differ_in_provider(drafted_bundle, provider, on_provider):
    providers = {"provider": "cpu", "draft_provider": "cpu", on_provider: provider}
    with make_speculation_cheap(edgespec.load(drafted_bundle, step_rows=4, **providers)) as model:
        backends = model.target, model.speculation.draft.backend
        assert [b.name for b in backends] == [
            "onnx" if p == provider else "native" for p in providers.values()
        ]
        result = model.generate(TOKENS[:9], raw=True, max_tokens=24, speculate="draft")
    assert result.stats.accepted > 3
    with edgespec.load(drafted_bundle, backend="native") as reference:
        assert_greedy(reference, TOKENS[:9], result.tokens, NEAR_TIE)


def test_a_provider_is_checked_and_reported_on_first_use_only(
    bundle, provider, caplog, tmp_path, monkeypatch
):
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path))
    with caplog.at_level(logging.WARNING, "edgespec"):
        for _ in range(2):
            name = load(bundle, provider=provider).provider
    (message,) = caplog.messages
    assert f"nodes on {name}" in message


def test_doctor_shows_where_the_nodes_ran(provider):
    command = [sys.executable, "-m", "edgespec", "doctor", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    check = found["provider_checks"][provider]
    assert check["placement"][find_provider(provider).name] > 0.8 * sum(check["placement"].values())
    assert check["logit_error"] < 0.03 and check["weight_share"] >= 0.95 and check["is_exact"]


def test_a_gpu_provider_keeps_the_cache_on_its_device(bundle, provider):
    if not find_provider(provider).device:
        pytest.skip(f"{provider} reads the host's memory")
    backend = load(bundle, provider=provider)
    backend.forward([4, 5], [-1, 0], 1)
    assert "cpu" not in {cache.device_name() for cache in backend._line.blocks._caches}


def test_a_devices_buffers_go_before_their_sessions(bundle, provider):
    if not find_provider(provider).device:
        pytest.skip(f"{provider} reads the host's memory")
    script = f"""import edgespec
for closes in (True, False):
    model = edgespec.load({str(bundle.folder)!r}, provider={provider!r}, step_rows=4)
    logits = model.logits([4, 5, 6])
    if closes:
        model.close()"""
    poisoned = os.environ | {"MALLOC_PERTURB_": "165"}  # so that a use after free crashes
    subprocess.run([sys.executable, "-c", script], env=poisoned, check=True)


def test_an_npu_provider_runs_the_fixed_graphs(provider, tiny_source, tmp_path):
    if find_provider(provider).device:
        pytest.skip(f"{provider} takes any shape")
    recipe = quick_recipe(tiny_source, fixed_rows=(1, 8), fixed_context=64)
    folder = export_bundle(recipe, tmp_path / "fixed").folder
    with (
        edgespec.load(folder, provider=provider, step_rows=8) as model,
        edgespec.load(folder, backend="native") as reference,
    ):
        assert (model.target.graph, model.context) == ("fixed", 64)
        check_speculation(model, reference, NEAR_TIE, max_tokens=24)
