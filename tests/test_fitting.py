import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import conv1d

import dynrecon as dr
from dynrecon.networks.architecture import LAYERS
from tests.helpers import compute_relative_error

FAST_OPTIONS = {"width": 32, "depth": 2, "features": 32, "points_per_step": 256, "progress": False}
POINTS, HELD_OUT_POINTS = np.random.default_rng(0).uniform(-1, 1, (2, 1000, 2))


def evaluate_signal(points):
    return np.sin(3 * points[..., 0]) * points[..., 1]


def test_field_interpolates_between_samples():
    channel_values = np.stack([evaluate_signal(POINTS), POINTS[:, 0]], -1)
    field = dr.fit_field(POINTS, channel_values, steps=300, **FAST_OPTIONS)
    assert (
        compute_relative_error(
            field(HELD_OUT_POINTS), np.stack([evaluate_signal(HELD_OUT_POINTS), HELD_OUT_POINTS[:, 0]], -1)
        )
        < 0.05
    )
    assert field(HELD_OUT_POINTS.reshape(10, 100, 2)).shape == (10, 100, 2)
    assert field(HELD_OUT_POINTS[0]).shape == (2,)
    assert field(HELD_OUT_POINTS[:0]).shape == (0, 2)


def test_large_mean_does_not_reduce_precision():
    pixels = POINTS.reshape(25, 40, 2)
    field = dr.fit_field(pixels, 1e9 + evaluate_signal(pixels), steps=300, **FAST_OPTIONS)
    assert compute_relative_error(field(HELD_OUT_POINTS)[:, 0] - 1e9, evaluate_signal(HELD_OUT_POINTS)) < 0.05


@pytest.mark.parametrize("layer", LAYERS)
def test_every_layer_fits_high_bandwidth_signal(layer):
    times = np.linspace(0, 1, 1000)[:, None]
    sinusoid = np.sin(2 * np.pi * 25 * times)
    field = dr.fit_field(times, sinusoid, layer=layer, bandwidth=12, steps=300, **FAST_OPTIONS | {"width": 48})
    assert compute_relative_error(field(times), sinusoid) < 0.2


def test_function_is_recovered_from_differences():
    """Constants are in the operator's null space, so a constant probe could not give the field's scale."""
    pairs = np.stack([POINTS, HELD_OUT_POINTS], 1)
    field = dr.fit_field(
        pairs,
        evaluate_signal(POINTS) - evaluate_signal(HELD_OUT_POINTS),
        lambda u: u[:, 0, 0] - u[:, 1, 0],
        steps=300,
        **FAST_OPTIONS,
    )
    actual = field(POINTS)[:, 0]
    expected = evaluate_signal(POINTS)
    assert compute_relative_error(actual - actual.mean(), expected - expected.mean()) < 0.05


@settings(max_examples=5)
@given(st.integers(-30, 30), st.integers(-30, 30), st.integers(-30, 30), st.integers(-(10**6), 10**6))
def test_fit_is_invariant_to_units(length_exponent, value_exponent, gain_exponent, origin):
    def fit_scaled_signal(length, value, gain, origin):
        points = length * (POINTS + origin)
        measured = value * gain * evaluate_signal(POINTS)[:, None]
        return dr.fit_field(points, measured, lambda u: gain * u, steps=3, **FAST_OPTIONS)(points) / value

    actual = fit_scaled_signal(2.0**length_exponent, 2.0**value_exponent, 2.0**gain_exponent, origin)
    assert compute_relative_error(actual, fit_scaled_signal(1, 1, 1, 0)) < 0.02


def test_seed_determines_fit():
    with torch.no_grad():
        first, repeated, reseeded = (
            dr.fit_field(POINTS, evaluate_signal(POINTS), steps=5, seed=s, **FAST_OPTIONS)(HELD_OUT_POINTS)
            for s in (0, 0, 1)
        )
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, reseeded)


def test_zero_measurements_give_zero_field():
    assert not dr.fit_field(POINTS, np.zeros(1000), steps=5, **FAST_OPTIONS)(HELD_OUT_POINTS).any()


@pytest.mark.parametrize("default_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "operator",
    [
        pytest.param(lambda values: values * torch.tensor([2.0], dtype=torch.float64), id="type-promotion"),
        pytest.param(lambda values: 2 * values.double(), id="explicit-cast"),
        pytest.param(lambda values: values @ torch.tensor([[2.0]], dtype=torch.float64), id="matrix"),
        pytest.param(lambda values: conv1d(values[:, None], torch.full((1, 1, 1), 2.0).double())[:, 0], id="conv"),
        pytest.param(lambda values: values @ torch.tensor([[2.0]]), id="default-dtype"),
    ],
)
def test_float64_operator_matches_float32_operator(operator, default_dtype):
    measured = evaluate_signal(POINTS)[:, None]
    expected = dr.fit_field(POINTS, measured, lambda values: 2 * values, steps=10, **FAST_OPTIONS)(HELD_OUT_POINTS)
    torch.set_default_dtype(default_dtype)
    try:
        actual = dr.fit_field(POINTS, measured, operator, steps=10, **FAST_OPTIONS)(HELD_OUT_POINTS)
    finally:
        torch.set_default_dtype(torch.float32)
    assert compute_relative_error(actual, expected) < 1e-3


def test_operator_error_unrelated_to_dtype_is_propagated():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        dr.fit_field(POINTS, np.ones((1000, 1)), lambda values: values @ torch.ones(3, 1), steps=1, **FAST_OPTIONS)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((POINTS, np.ones(999)), {}, "same rows"),
        ((POINTS[:, 0], np.ones(1000)), {}, r"\(rows, ..., axes\)"),
        ((POINTS.reshape(25, 40, 2), np.ones((25, 39))), {}, "needs a value"),
        ((POINTS, np.full(1000, np.nan)), {}, "NaN"),
        ((POINTS, np.ones(1000), lambda u: u), {}, r"predictions of shape \(1000, 1\), but measured needs \(1000,\)"),
        ((POINTS, np.ones(1000), lambda u: u.detach().numpy()), {}, "gradient"),
        ((POINTS, np.ones((1000, 1)), lambda u: 0 * u), {}, "only zeros"),
        ((POINTS, np.ones(1000), "blur"), {}, "must be a function"),
        ((POINTS, np.ones(1000)), {"layer": "tanh"}, "layer"),
        ((POINTS, np.ones(1000)), {"steps": 0}, "steps"),
        ((POINTS, np.ones(1000)), {"width": 10**7}, "memory"),
    ],
)
def test_invalid_input_raises_input_error(arguments, options, message):
    with pytest.raises(dr.InputError, match=message):
        dr.fit_field(*arguments, **options)


def test_divergence_raises_error():
    with pytest.raises(dr.DivergenceError):
        dr.fit_field(POINTS, evaluate_signal(POINTS), layer="relu", learning_rate=1e12, steps=20, **FAST_OPTIONS)


@pytest.mark.parametrize("layer", ["siren", "wire", "mfn"])
@pytest.mark.slow
def test_learnt_frequencies_are_stable_at_audio_bandwidth(layer):
    times = np.linspace(0, 1, 8000)[:, None]
    sinusoid = np.sin(2 * np.pi * 600 * times)
    field = dr.fit_field(
        times, sinusoid, layer=layer, bandwidth=300, steps=500, width=64, progress=False, points_per_step=512
    )
    assert compute_relative_error(field(times), sinusoid) < 0.8
