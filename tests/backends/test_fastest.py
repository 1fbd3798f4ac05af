"""The default backend. The CPU provider stands in for a GPU, and the timings are given."""

import dataclasses
import importlib.metadata
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

import edgespec
from edgespec.backends import fastest
from edgespec.backends.onnx import opening, providers
from edgespec.backends.onnx.placement import Placement, placement
from edgespec.bundle.reading import open_bundle
from edgespec.cli.doctor import doctor
from edgespec.errors import EdgespecError
from edgespec.report import bandwidth


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Its `seconds` for a step, where native takes 1, and the backends that were `timed`."""
    monkeypatch.setenv("EDGESPEC_CACHE", str(tmp_path))
    stand_in = dataclasses.replace(providers.CPU, package="onnxruntime")
    for module in (fastest, providers):
        monkeypatch.setattr(module, "PROVIDERS", {"cpu": providers.CPU, "fast": stand_in})
    monkeypatch.setattr("edgespec.backends.choice.CPU", SimpleNamespace(name="none"))
    monkeypatch.setattr(opening, "TOKENS_A_STEP", {1: 1.0})
    gpu = SimpleNamespace(seconds=0.5, timed=[])

    def step_seconds(backend):
        gpu.timed.append(backend.name)
        if isinstance(gpu.seconds, BaseException) and backend.name == "onnx":
            raise gpu.seconds
        return gpu.seconds if backend.name == "onnx" else 1.0

    monkeypatch.setattr(fastest, "step_seconds", step_seconds)
    return gpu


def backend(source, **options):
    with edgespec.load(source, **options) as model:
        assert model.generate("Hi", max_tokens=2).tokens
        return model.backend


@pytest.mark.parametrize(
    ("seconds", "chosen"), [(0.5, "onnx"), (0.9, "native"), (EdgespecError("no driver"), "native")]
)
def test_the_fastest_is_chosen_and_remembered(gpu, drafted_bundle, seconds, chosen):
    gpu.seconds = seconds
    assert [backend(drafted_bundle) for _ in range(2)] == [chosen] * 2
    assert gpu.timed == ["native", "onnx"]


def test_a_checkpoint_moves_too(gpu, tiny_source):
    assert backend(tiny_source) == "onnx"


@pytest.mark.parametrize("options", [{"backend": "native"}, {"provider": "cpu"}, {"kv": "int4"}])
def test_an_option_for_the_cpu_keeps_it_there(gpu, drafted_bundle, options):
    assert (backend(drafted_bundle, **options), gpu.timed) == ("native", [])


def test_a_provider_that_takes_too_little_is_not_chosen(gpu, drafted_bundle, monkeypatch):
    monkeypatch.setattr(opening, "placement", lambda *_: Placement({}, 0.9))
    assert (backend(drafted_bundle), gpu.timed) == ("native", ["native"])


def test_an_interrupted_trial_is_repeated_and_a_fatal_one_is_not(gpu, drafted_bundle, monkeypatch):
    gpu.seconds = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        backend(drafted_bundle)
    write = fastest.Record.write
    with monkeypatch.context() as dying, pytest.raises(KeyboardInterrupt):  # it writes no more
        dying.setattr(fastest.Record, "write", lambda *a: len(gpu.timed) < 3 and write(*a))
        backend(drafted_bundle)
    gpu.seconds = 0.5
    assert (backend(drafted_bundle), gpu.timed) == ("native", ["native", "onnx", "onnx"])


def test_doctor_measures_again_and_shows_it(gpu, drafted_bundle, monkeypatch):
    monkeypatch.setattr(bandwidth, "buffer_mebibytes", lambda: 8)
    assert backend(drafted_bundle) == "onnx"
    gpu.seconds = 2.0
    (app := typer.Typer()).command()(doctor)
    shown = " ".join(CliRunner().invoke(app, ["--model", str(drafted_bundle)]).stdout.split())
    assert "cpu 1.0 tokens a second, the default fast 0.5 tokens a second" in shown
    assert backend(drafted_bundle) == "native"


@pytest.mark.parametrize(
    ("library", "tried"), [("libggml-cpu.so", {}), ("libggml-metal.0.dylib", {"gpu": "1"})]
)
def test_llama_cpp_is_tried_if_it_was_built_for_a_gpu(monkeypatch, library, tried):
    files = f"include/ggml-cuda.h,,\nllama_cpp/lib/{library},,\n"
    package = SimpleNamespace(version="1", read_text=lambda _: files)
    monkeypatch.setattr(importlib.metadata, "distribution", lambda _: package)
    assert fastest.accelerators("gguf") == tried


def test_a_providers_share_is_of_bytes_and_not_of_nodes(drafted_bundle):
    tensors = open_bundle(drafted_bundle).manifest.target.tensors

    def share(taken, left):
        parts = [
            SimpleNamespace(
                ep_name=owner,
                get_nodes=lambda names=names: [
                    SimpleNamespace(op_type="MatMulNBits", name=f"1({n})") for n in names
                ],
            )
            for owner, names in ((providers.CPU.name, taken), ("other", left))
        ]
        session = SimpleNamespace(get_provider_graph_assignment_info=lambda: parts)
        return placement(session, providers.CPU, tensors).weight_share

    head, small = (
        tensors["head"].nbytes,
        tensors["layers.0.k"].nbytes + tensors["layers.0.v"].nbytes,
    )
    assert share(["head"], ["layers.0.k,layers.0.v"]) == head / (head + small)
    with pytest.raises(EdgespecError, match="of the model's weights"):
        share(["layers.0.k", "layers.0.v"], ["head"])
