"""A float32 vector register as a numba type, so that kernels can keep their accumulators in registers.

The operations are LLVM's generic ones, which it lowers to AVX-512, AVX2 or NEON. The arithmetic operators accept
vectors and scalars. An `offset` is a flat index into a C-contiguous float32 array, and
is not bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.polynomial import Chebyshev, Polynomial

from dynrecon.kernels.compilation import compile_inline

LANE_COUNT = 16 if llvmlite.binding.get_host_cpu_features().get("avx512f") else 8

_IR_FLOAT = ir.FloatType()
_IR_INT = ir.IntType(32)
_IR_FLOAT_VECTOR = ir.VectorType(_IR_FLOAT, LANE_COUNT)
_IR_INT_VECTOR = ir.VectorType(_IR_INT, LANE_COUNT)
_FLOAT32_BYTE_COUNT = 4
_FLOAT32_EXPONENT_BIAS = 127
_FLOAT32_MANTISSA_BIT_COUNT = 23
_MIN_EXPONENT = -30.0  # smaller powers of two are flushed to 0: their products are subnormal numbers, which are slow


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANE_COUNT}")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _IR_FLOAT_VECTOR)


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.Constant(_IR_FLOAT_VECTOR, None), scalar, _IR_INT(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(_IR_INT_VECTOR, None))


def _emit_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the pointer for an intrinsic whose first two arguments are an array and an offset."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _emit_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer = _emit_element_pointer(context, builder, signature, arguments)
    return builder.bitcast(pointer, _IR_FLOAT_VECTOR.as_pointer())


def _create_code_generator(emit_operation: Callable[..., Any]) -> Callable[..., Any]:
    """Return a code generator that broadcasts scalar arguments, and calls `emit_operation(builder, *vectors)`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = []
        for numba_type, argument in zip(signature.args, arguments, strict=True):
            if numba_type != _VECTOR:
                argument = _emit_broadcast(builder, context.cast(builder, argument, numba_type, types.float32))
            vectors.append(argument)
        return emit_operation(builder, *vectors)

    return generate_code


def _define_unary_intrinsic(emit_operation: Callable[..., Any], return_type: Any = _VECTOR) -> Any:
    @intrinsic
    def apply_operation(_: Any, operand: Any) -> Any:
        return return_type(operand), _create_code_generator(emit_operation)

    return apply_operation


def _define_binary_intrinsic(emit_operation: Callable[..., Any]) -> Any:
    @intrinsic
    def apply_operation(_: Any, left: Any, right: Any) -> Any:
        return _VECTOR(left, right), _create_code_generator(emit_operation)

    return apply_operation


def _define_binary_operator(python_operator: Any, instruction: str) -> None:
    def emit_instruction(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, instruction)(left, right, flags=("contract",))

    apply_operation = _define_binary_intrinsic(emit_instruction)

    @overload(python_operator)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]  # must equal the lambda's signature
        return (lambda left, right: apply_operation(left, right)) if _VECTOR in (left, right) else None


_define_binary_operator(operator.add, "fadd")
_define_binary_operator(operator.sub, "fsub")
_define_binary_operator(operator.mul, "fmul")
_define_binary_operator(operator.truediv, "fdiv")


@intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Read `LANE_COUNT` consecutive elements, starting at `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_vector_pointer(context, builder, signature, arguments)
        return builder.load(pointer, align=_FLOAT32_BYTE_COUNT)

    return _VECTOR(array, types.intp), generate_code


@intrinsic
def broadcast_element(_: Any, array: Any, offset: Any) -> Any:
    """Read the element at `offset` into every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_element_pointer(context, builder, signature, arguments)
        return _emit_broadcast(builder, builder.load(pointer))

    return _VECTOR(array, types.intp), generate_code


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `LANE_COUNT` consecutive elements, starting at `offset`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _emit_vector_pointer(context, builder, signature, arguments)
        builder.store(arguments[2], pointer, align=_FLOAT32_BYTE_COUNT)

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def prefetch_element(_: Any, array: Any, offset: Any) -> Any:
    """Start to load the cache line of the element at `offset`. An invalid address is ignored."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.bitcast(_emit_element_pointer(context, builder, signature, arguments), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _IR_INT, _IR_INT, _IR_INT])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, _IR_INT(0), _IR_INT(3), _IR_INT(1)])  # a read, into all levels, of data

    return types.void(array, types.intp), generate_code


def _emit_integer_exp2(builder: Any, exponent: Any) -> Any:
    integer_exponent = builder.fptosi(exponent, _IR_INT_VECTOR)
    biased_exponent = builder.add(integer_exponent, ir.Constant(_IR_INT_VECTOR, _FLOAT32_EXPONENT_BIAS))
    bits = builder.shl(biased_exponent, ir.Constant(_IR_INT_VECTOR, _FLOAT32_MANTISSA_BIT_COUNT))
    power = builder.bitcast(bits, _IR_FLOAT_VECTOR)
    is_underflow = builder.fcmp_ordered("<", exponent, ir.Constant(_IR_FLOAT_VECTOR, _MIN_EXPONENT))
    return builder.select(is_underflow, ir.Constant(_IR_FLOAT_VECTOR, 0.0), power)


def _define_llvm_function(name: str) -> Any:
    def emit_call(builder: Any, vector: Any) -> Any:
        function_type = ir.FunctionType(_IR_FLOAT_VECTOR, [_IR_FLOAT_VECTOR])
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}f32")
        return builder.call(function, [vector])

    return _define_unary_intrinsic(emit_call)


def _define_reduction(emit_combination: Callable[..., Any]) -> Any:
    def emit_reduction(builder: Any, vector: Any) -> Any:
        """Combine the upper half of the lanes with the lower half, until one lane remains."""
        while half_count := vector.type.count // 2:
            mask_type = ir.VectorType(_IR_INT, half_count)
            masks = [ir.Constant(mask_type, list(range(start, start + half_count))) for start in (0, half_count)]
            vector = emit_combination(builder, *(builder.shuffle_vector(vector, vector, mask) for mask in masks))
        return builder.extract_element(vector, _IR_INT(0))

    return _define_unary_intrinsic(emit_reduction, types.float32)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    """Return `right` where either operand is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _emit_permutation(builder: Any, vector: Any, lanes: Any) -> Any:
    """Return `vector[lanes]`, for whole numbers below `LANE_COUNT`. LLVM lowers this pattern to one instruction."""
    indices = builder.fptosi(lanes, _IR_INT_VECTOR)
    result = ir.Constant(_IR_FLOAT_VECTOR, None)
    for lane in map(_IR_INT, range(LANE_COUNT)):
        element = builder.extract_element(vector, builder.extract_element(indices, lane))
        result = builder.insert_element(result, element, lane)
    return result


@intrinsic
def get_lane_indices(_: Any) -> Any:
    """Return the vector (0, 1, 2, ...)."""
    return _VECTOR(), lambda *_: ir.Constant(_IR_FLOAT_VECTOR, [float(lane) for lane in range(LANE_COUNT)])


broadcast_scalar = _define_unary_intrinsic(lambda builder, vector: vector)
get_first_lane = _define_unary_intrinsic(
    lambda builder, vector: builder.extract_element(vector, _IR_INT(0)), types.float32
)
permute_lanes = _define_binary_intrinsic(_emit_permutation)
sum_lanes = _define_reduction(lambda builder, left, right: builder.fadd(left, right))
reduce_max = _define_reduction(_emit_maximum)
reduce_min = _define_reduction(_emit_minimum)
compute_maximum = _define_binary_intrinsic(_emit_maximum)
compute_minimum = _define_binary_intrinsic(_emit_minimum)
compute_abs = _define_llvm_function("fabs")
compute_floor = _define_llvm_function("floor")
compute_sqrt = _define_llvm_function("sqrt")
_round_vector = _define_llvm_function("rint")
_compute_integer_exp2 = _define_unary_intrinsic(_emit_integer_exp2)


def _fit_polynomial(function: Callable[..., Any], degree: int) -> tuple[Any, ...]:
    """Return the ascending coefficients of the Chebyshev interpolant of `function` on [-1/2, 1/2]."""
    interpolant = Chebyshev.interpolate(function, degree, domain=(-0.5, 0.5))
    return tuple(interpolant.convert(kind=Polynomial).coef.tolist())


_EXP2_COEFFICIENTS = _fit_polynomial(np.exp2, 5)
_SINE_ODD_COEFFICIENTS = _fit_polynomial(lambda turns: np.sin(2 * np.pi * turns), 11)[1::2]


@compile_inline
def _evaluate_quintic(coefficients: Any, x: Any) -> Any:
    c0, c1, c2, c3, c4, c5 = coefficients
    return c0 + x * (c1 + x * (c2 + x * (c3 + x * (c4 + x * c5))))


@compile_inline
def compute_exp2(exponent: Any) -> Any:
    """Return 2**exponent for `exponent` <= 0, to float32 accuracy."""
    integer_part = _round_vector(exponent)
    return _compute_integer_exp2(integer_part) * _evaluate_quintic(_EXP2_COEFFICIENTS, exponent - integer_part)


@compile_inline
def compute_sine(turns: Any) -> Any:
    """Return sin(2 pi turns), to float32 accuracy."""
    fraction = turns - _round_vector(turns)
    return fraction * _evaluate_quintic(_SINE_ODD_COEFFICIENTS, fraction * fraction)
