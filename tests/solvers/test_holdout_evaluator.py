import numpy as np

from dynrecon.solvers.template.holdout_evaluator import fit_ensemble_weights, has_significantly_lower_error

NOISE, FIRST_ERROR, SECOND_ERROR = np.random.default_rng(0).normal(size=(3, 20_000))


def test_independent_errors_get_inverse_variance_weights():
    actual = fit_ensemble_weights([NOISE + FIRST_ERROR, NOISE + 2 * SECOND_ERROR])
    np.testing.assert_allclose(actual, [0.8, 0.2], atol=0.02)


def test_larger_correlated_error_gets_zero_weight():
    actual = fit_ensemble_weights([NOISE + FIRST_ERROR, NOISE + 2 * FIRST_ERROR])
    np.testing.assert_allclose(actual, [1, 0], atol=1e-9)


def test_significance_test_rejects_equal_error_variances():
    assert has_significantly_lower_error(NOISE + 0.1 * FIRST_ERROR, NOISE + 0.3 * SECOND_ERROR)
    assert not has_significantly_lower_error(NOISE + 0.1 * FIRST_ERROR, NOISE + 0.1 * SECOND_ERROR)
