import numpy as np
import pytest
import torch

from dynrecon.problem.measurements import Measurements, divide_on_device

UNIT = 0.7310585786300049
LAYOUTS = {
    "contiguous": lambda values: values,
    "reversed": lambda values: values[::-1, :, ::-1],
    "one reversed view": lambda values: values[:1][::-1],
    "transposed": np.asfortranarray,
    "read-only": lambda values: np.broadcast_to(values[0], values.shape),
}


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scaled_values_equal_rounded_float64_quotients(layout, device_name):
    device = torch.device(device_name)
    for dtype in "f2", "f4", ">f4", "f8", "g", "u2", "i4", "i8", "?":
        values = LAYOUTS[layout](np.random.default_rng(0).uniform(0, 3e4, (5, 7, 90)).astype(dtype))
        original_values = values.copy()
        expected = (values.astype(np.float64) / UNIT).astype(np.float32)
        measurements = Measurements(values, unit=UNIT, device=device)
        for actual in measurements.tensors[0], divide_on_device(values, UNIT, device):
            assert actual.is_contiguous()
            np.testing.assert_array_equal(actual.cpu().numpy(), expected, strict=True)
        np.testing.assert_array_equal(values, original_values)
