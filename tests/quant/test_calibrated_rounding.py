import numpy as np
import pytest

from edgespec.quant.cache import allocate_bits, through_four_bits
from edgespec.quant.compensation import feedback_of, quantize_compensated, shrink
from edgespec.quant.grid import dequantize, quantize
from edgespec.quant.search import channel_scales, quantize_weighted


@pytest.fixture(params=range(3))
def layer(request):
    """Weights, and two draws of correlated inputs with a few large channels."""
    random = np.random.default_rng(request.param)
    mixing = random.normal(size=(40, 320)) * np.where(random.random(320) < 0.05, 8, 1)
    inputs = random.normal(size=(2, 2000, 40)) @ mixing + random.normal(size=(2, 2000, 320))
    return random.normal(size=(48, 320)).astype(np.float32), *inputs.astype(np.float32)


def test_each_refinement_lowers_the_error_on_unseen_inputs(layer):
    weights, seen, unseen = layer
    importance, ones = np.square(seen).mean(axis=0), np.ones(320, np.float32)
    scaling = channel_scales(weights, importance)
    shrink(moments := seen.T @ seen, len(seen))
    rounded, searched, scaled, compensated = (
        np.square(unseen @ (dequantize(quantized) / factors - weights).T).mean()
        for quantized, factors in (
            (quantize(weights, "int4"), ones),
            (quantize_weighted(weights, importance), ones),
            (quantize_weighted(weights * scaling, importance / scaling**2), scaling),
            (quantize_compensated(weights, feedback_of(moments), scaling), scaling),
        )
    )
    assert searched < 0.8 * rounded
    assert scaled < searched
    assert compensated < 0.5 * scaled


@pytest.mark.parametrize("tokens", [160, 320, 1280])
def test_compensation_from_few_tokens_does_not_harm_unseen_inputs(tokens):
    """A feed-forward block's inner channels are like these: sparse, and barely correlated."""
    random, ones = np.random.default_rng(tokens), np.ones(320, np.float32)
    weights = random.normal(size=(96, 320)).astype(np.float32)
    seen, unseen = (random.normal(size=(2, n, 320)).prod(axis=0) for n in (tokens, 4000))
    moments = (seen.T @ seen).astype(np.float32)

    def error(quantized):
        return np.square(unseen @ (dequantize(quantized) - weights).T).mean()

    plain = error(quantize_weighted(weights, moments.diagonal()))
    assert error(quantize_compensated(weights, feedback_of(moments), ones)) > 1.06 * plain
    shrink(moments, tokens)
    assert error(quantize_compensated(weights, feedback_of(moments), ones)) < 1.04 * plain


def test_dead_inputs_and_zero_weights_stay_finite(layer):
    weights, seen, _ = layer
    weights[:, :32], weights[5], seen[:, 32:70] = 0, 0, 0
    feedback = feedback_of(seen.T @ seen)
    scaling = channel_scales(weights, feedback.importance)
    for quantized in (
        quantize_weighted(weights * scaling, feedback.importance),
        quantize_compensated(weights, feedback, scaling),
    ):
        found = dequantize(quantized)
        assert np.isfinite(found).all()
        assert not found[5].any()


def test_the_rotation_keeps_an_outlier_from_ruining_a_four_bit_head():
    heads = np.random.default_rng(0).normal(size=(500, 64)).astype(np.float32)
    heads[:, 7] *= 30
    error = np.square(through_four_bits(heads) - heads).sum() / np.square(heads).sum()
    assert error < 0.011  # the best 16 levels for normal values give 0.0095


def test_the_most_harmed_side_gets_eight_bits():
    harms = [(1.0, 1.0)] * 9 + [(1.0, 5.0)]
    assert allocate_bits(harms) == ((4, 4),) * 9 + ((4, 8),)
