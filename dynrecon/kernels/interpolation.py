"""Linear and bilinear interpolation in a flat array, and their adjoints.

`corners` holds four indices: top left, top right, bottom left and bottom right. A weight is that of the higher index.
"""

from typing import Any

from numba import uintp

from dynrecon.kernels.compilation import compile_inline

type Array = Any


@compile_inline
def access_linear(array: Array, index: int, stride: int, weight: float, value: float, is_adjoint: bool) -> float:
    """Interpolate between `index` and `index + stride`. If `is_adjoint`, scatter `value` to them instead."""
    lower_index = uintp(index)
    upper_index = uintp(index + stride)
    if is_adjoint:
        array[lower_index] += value - weight * value
        array[upper_index] += weight * value
        return value
    return array[lower_index] + weight * (array[upper_index] - array[lower_index])


@compile_inline
def interpolate_bilinear(values: Array, corners: Any, y_weight: float, x_weight: float) -> Any:
    """Return the interpolated value, and its derivatives with respect to `y_weight` and `x_weight`."""
    top_left, top_right, bottom_left, bottom_right = corners
    top_slope = values[top_right] - values[top_left]
    bottom_slope = values[bottom_right] - values[bottom_left]
    top_value = values[top_left] + x_weight * top_slope
    y_slope = values[bottom_left] + x_weight * bottom_slope - top_value
    return top_value + y_weight * y_slope, y_slope, top_slope + y_weight * (bottom_slope - top_slope)


@compile_inline
def scatter_bilinear(output: Array, corners: Any, y_weight: float, x_weight: float, value: float) -> None:
    """Add the adjoint of `interpolate_bilinear`, applied to `value`, to `output`."""
    top_left, top_right, bottom_left, bottom_right = corners
    bottom_value = y_weight * value
    top_value = value - bottom_value
    output[top_left] += top_value - x_weight * top_value
    output[top_right] += x_weight * top_value
    output[bottom_left] += bottom_value - x_weight * bottom_value
    output[bottom_right] += x_weight * bottom_value
