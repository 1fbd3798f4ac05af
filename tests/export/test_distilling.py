"""--fit-scales and --fit-adapters."""

import dataclasses
import importlib.util
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from tiny_models import FAMILIES, quick_recipe, write_tiny_checkpoint

import edgespec
from edgespec.backends.top import log_softmax
from edgespec.bundle.reading import read_tensor, tensors_of
from edgespec.errors import UsageError
from edgespec.export import distilling
from edgespec.export.calibrate.conversion import float_logits
from edgespec.export.early_exit import distillation, fitting
from edgespec.export.hf.checkpoint import open_checkpoint
from edgespec.export.model_writer import round_model
from edgespec.export.pipeline import export_bundle
from edgespec.export.recipe import Recipe
from edgespec.export.training import loop, product, scales
from edgespec.export.training.network import Network
from edgespec.quant.grid import as_floats
from edgespec.runtime.early_exit import parse_early_exit

TOKENS = np.random.default_rng(0).integers(3, 320, 100).tolist()


@pytest.fixture(autouse=True)
def counted_time(monkeypatch):
    """Each step takes a second, so that a budget is a number of steps on any machine."""
    steps, step = [], loop._Run.step
    monkeypatch.setattr(loop._Run, "step", lambda *given: steps.append(step(*given)))
    for module in (scales, distillation):
        monkeypatch.setattr(module, "train", partial(loop.train, clock=lambda: len(steps)))


def kl(found, wanted):
    found, wanted = log_softmax(found), log_softmax(wanted)
    return (np.exp(wanted) * (wanted - found)).sum(axis=1).mean()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_network_is_the_model(family, tmp_path):
    checkpoint = open_checkpoint(write_tiny_checkpoint(tmp_path, family=family))
    assert checkpoint.architecture.why_not_trainable() is None
    found = Network(round_model(checkpoint, "target", "f16")).logits(TOKENS, 100).cpu().numpy()
    wanted = float_logits(checkpoint, [TOKENS])
    assert np.std(found - wanted) < 0.005 * wanted.std()


@pytest.mark.parametrize("dtype, error", [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_gradients_are_those_of_the_whole_matrices(tiny_source, dtype, error, monkeypatch):
    monkeypatch.setattr(product, "_TILE_WEIGHTS", 3000)
    tensors = round_model(open_checkpoint(tiny_source), "target", "int4")
    rounded, whole = Network(tensors), Network(tensors)
    levels, whole._levels, rounded._dtype = whole._levels, {}, dtype
    for network in (rounded, whole):
        network.gains = {
            n: torch.zeros_like(network.factors[n], requires_grad=True) for n in levels
        }
    gains, whole.gains = whole.gains, {}
    for name, each in levels.items():
        whole.factors[name] = (each * (whole.factors[name] * (1 + gains[name]))[..., None]).flatten(
            1
        )
    for network in (rounded, whole):
        network.logits(TOKENS, 9).square().mean().backward()
    for name, gain in gains.items():
        assert (rounded.gains[name].grad - gain.grad).abs().max() < error * gain.grad.abs().max()


@pytest.mark.parametrize("flags", [{}, {"bits": 5.5}])
def test_distilled_scales_lose_less(tiny_source, tmp_path, flags, monkeypatch):
    monkeypatch.setattr(scales._Distillation, "learning_rate", 2e-3)
    source = open_checkpoint(tiny_source)
    tokens = source.codec.encode_prompt("Where do the birds go in the winter, and why?") + TOKENS
    wanted, losses = float_logits(source, [tokens]), []
    for minutes in (0, 1):
        recipe = quick_recipe(tiny_source, fit_scales=minutes, **flags)
        with edgespec.load(
            export_bundle(recipe, tmp_path / str(minutes)).folder, kv="f16"
        ) as model:
            losses.append(kl(model.logits(tokens), wanted))
    assert losses[1] < 0.97 * losses[0]


def test_an_interrupted_distillation_resumes(tiny_source, tmp_path):
    recipe, told = quick_recipe(tiny_source, fit_scales=0.2), []

    def progress(stage, share):
        if "held-out KL" in stage:
            told.append(stage)
            if len(told) == 1:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_bundle(recipe, tmp_path / "out", progress=progress)
    bundle = export_bundle(recipe, tmp_path / "out", progress=progress)
    assert [each.startswith("After 0.0") for each in told] == [True, False]
    assert bundle.manifest.settings["scales"] == "distilled for 0.2 minutes"


def test_best_distils_for_a_time_that_grows_with_the_model(tiny_source, monkeypatch):
    told, target = [], open_checkpoint(tiny_source)

    def minutes(**flags):
        return distilling.scale_minutes(Recipe("x", **flags), target, lambda s, _: told.append(s))

    assert minutes(effort="best") == 0
    monkeypatch.setattr(type(target), "shape", lambda *_: (10**8 // len(target.tensor_names), 2))
    assert minutes(effort="best") == pytest.approx(2)
    assert minutes() == minutes(effort="best", fit_scales=0) == 0
    monkeypatch.setattr(distilling, "memory_bytes", lambda: 1e9)
    assert minutes(effort="best") == 0 and "GB of memory" in told.pop()
    assert minutes(effort="best", fit_scales=3) == 3
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert minutes(effort="best") == 0 and "needs torch" in told[0]
    with pytest.raises(UsageError, match=r"--fit-scales cannot train .* needs torch"):
        distilling.check_distillable(Recipe("x", fit_scales=1), target)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    source = write_tiny_checkpoint(
        tmp_path_factory.mktemp("deep"), family="gemma3", num_hidden_layers=4
    )
    recipe = quick_recipe(source, lora_drop=True)
    return recipe, export_bundle(recipe, tmp_path_factory.mktemp("fitted") / "bundle")


@pytest.mark.parametrize("setting", ["lora-drop:speedup=1.2", "skipdecode:speedup=1.2,horizon=40"])
def test_training_skips_as_native_does(deep, setting):
    bundle = deep[1]
    stored = bundle.manifest.early_exit.adapters
    arrays = {
        n: as_floats(t.precision, read_tensor(bundle, stored, n)) for n, t in stored.tensors.items()
    }
    student = distillation.Skipping(Network(tensors_of(bundle, bundle.manifest.target)), arrays)
    with edgespec.load(bundle.folder, kv="f16") as model, torch.no_grad():
        steps = model.depths.schedule(parse_early_exit(setting), 10).steps(range(100))
        found = student.logits(TOKENS, 100, steps).cpu().numpy()
        wanted = model.logits(TOKENS, setting, 10)
        assert np.std(found - wanted) < np.std(model.logits(TOKENS) - wanted) / 8


def test_distillation_mends_poor_adapters(deep, tmp_path, monkeypatch):
    """A random model has next to nothing else to learn."""
    fit, found = fitting.fit_low_rank, []

    def poorly(inputs, updates, rank):
        return fit(inputs, updates + 30 * updates.std(), rank)

    monkeypatch.setattr(fitting, "fit_low_rank", poorly)
    # Keep the last round: adapters so poor always give one token, which is often the model's.
    rounds = itertools.count()
    monkeypatch.setattr(distillation._Distillation, "score", lambda _: next(rounds) / 100)
    for minutes in (None, 2):
        recipe = dataclasses.replace(deep[0], fit_adapters=minutes)
        found.append(export_bundle(recipe, tmp_path / str(minutes)).manifest.early_exit)
    curve = found[1].adapters.fitting
    assert not found[0].adapters.fitting and curve[-1][0] == 2
    losses = [sum(x.kl for x in each.losses if "paper" not in x.method) for each in found]
    assert losses[1] < 0.7 * losses[0]
