"""Real exports by optimum-cli, as a target, as a draft, and as a peer."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from backend_checks import TOKENS, assert_greedy, check_random_trees, check_speculation
from scripted import make_speculation_cheap
from tiny_models import STOP_TOKENS, write_bundle, write_tiny_checkpoint

import edgespec
from edgespec.errors import EdgespecError, UsageError
from edgespec.report.peers import Asked, PeerSetup, open_peer
from edgespec.report.peers.contract import Choice

pytest.importorskip("optimum.onnxruntime")

FLOAT16_NOISE = 0.05  # of the reference's cache


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "tiny"
    return write_tiny_checkpoint(folder, architectures=["LlamaForCausalLM"])


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimum")
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "onnx"]
    subprocess.run(
        [*command, "-m", source, "--task", "text-generation-with-past", folder], check=True
    )
    return folder


@pytest.fixture(scope="module")
def reference(source, tmp_path_factory):
    with edgespec.load(write_bundle(source, tmp_path_factory.mktemp("bundle")).folder) as model:
        yield model


def test_it_runs_as_a_target(exported, reference):
    with edgespec.load(exported) as model:
        assert model.codec.encode_prompt("Hi") == reference.codec.encode_prompt("Hi")
        check_random_trees(model.target, reference.logits, FLOAT16_NOISE)
        model.reset()
        found = model.logits(TOKENS[:300])
        np.testing.assert_allclose(found, reference.logits(TOKENS[:300]), atol=FLOAT16_NOISE)
        check_speculation(model, reference, FLOAT16_NOISE)


def test_it_runs_as_a_draft(exported, reference):
    with make_speculation_cheap(edgespec.load(reference.source.location, exported)) as model:
        result = model.generate(TOKENS[:9], raw=True, max_tokens=40, speculate="draft")
    assert result.stats.accepted > 20
    assert_greedy(reference, TOKENS[:9], result.tokens, 0)


def test_what_it_cannot_do_is_said(exported, tmp_path):
    with pytest.raises(UsageError, match="only the onnx backend"):
        edgespec.load(exported, backend="native")
    (shutil.copytree(exported, tmp_path / "a") / "model.onnx").write_bytes(b"no graph")
    with pytest.raises(EdgespecError, match=r"cannot load .*model\.onnx"):
        edgespec.load(tmp_path / "a")


def test_the_peer_gives_the_greedy_answer(source, reference, tmp_path):
    setup = PeerSetup(str(source), None, "int4", 2, 96, STOP_TOKENS, tmp_path)
    peer = open_peer(Asked("optimum"), setup)
    (weights,) = peer.menu.weights
    assert "int8" in weights
    for attention in peer.menu.attention:
        timing = peer.answer(Choice(weights, attention), TOKENS[:20], 30)
        assert (len(timing.tokens), timing.target_passes) == (30, 29)
        assert_greedy(reference, TOKENS[:20], timing.tokens, 1.0)
