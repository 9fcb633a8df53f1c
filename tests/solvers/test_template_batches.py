import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dynrecon.solvers.template.batches import plan_batches


@given(
    view_count=st.integers(1, 300),
    time_count=st.integers(1, 300),
    bin_count=st.sampled_from([1, 32, 64]),
    views_per_step=st.integers(8, 100),
)
def test_every_view_is_used_and_groups_share_a_time_bin(view_count, time_count, bin_count, views_per_step):
    generator = np.random.default_rng(0)
    times = generator.choice(np.linspace(0, 1, time_count), view_count)
    angles = generator.uniform(0, 7, view_count)
    batches = plan_batches(times, angles, bin_count, views_per_step, np.ones(120), generator)
    np.testing.assert_allclose(batches.weights.sum((1, 2)), 1)
    assert set(batches.views[batches.weights > 0]) == set(range(view_count))
    assert np.ptp(times[batches.views], axis=2).max() <= 1 / bin_count + 1e-12
