"""Portable SIMD intrinsics for numba kernels whose inner loops are not auto-vectorized.

Each intrinsic receives numba types, and returns a signature and a function that generates LLVM vector instructions.
LLVM selects the machine instructions: `multiply_add_pairs` becomes VPDPWSSD with VNNI, PMADDWD on other x86 processors
and widening multiplies on Arm, with the same result on all. Arrays must be C-contiguous, an index counts elements from
the start of the array, and bounds are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_INT32 = ir.IntType(32)


class SimdVectorType(types.Type):
    """The numba type of a vector of `n_lanes` values of `dtype`. It supports +, -, *, /, << and >> lane by lane."""

    def __init__(self, dtype: Any, n_lanes: int) -> None:
        self.dtype, self.n_lanes = dtype, n_lanes
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"Vector({dtype}, {n_lanes})")


@register_model(SimdVectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: SimdVectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.n_lanes))


def _emit_element_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, pointee_type: Any
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), pointee_type.as_pointer())


def _emit_shuffle(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(lane_indices)), lane_indices))


def _emit_broadcast(builder: Any, value: Any, n_lanes: int) -> Any:
    single_lane = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, _INT32(0))
    return _emit_shuffle(builder, single_lane, [0] * n_lanes)


def _emit_intrinsic_call(builder: Any, symbol: str, result: Any, value: Any) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [value.type]), symbol)
    return builder.call(function, [value])


@intrinsic(prefer_literal=True)
def load_vector(typing_context: Any, array: Any, index: Any, n_lanes: Any) -> Any:
    """Return `array.flat[index : index + n_lanes]`. `n_lanes` must be a compile-time constant."""
    vector = SimdVectorType(array.dtype, n_lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointee_type = context.get_value_type(vector)
        pointer = _emit_element_pointer(context, builder, array, values[0], values[1], pointee_type)
        return builder.load(pointer, align=1, typ=pointee_type)

    return vector(array, types.intp, n_lanes), generate_code


@intrinsic(prefer_literal=True)
def broadcast_pair(typing_context: Any, array: Any, index: Any, n_repeats: Any) -> Any:
    """Return the int16 pair `array.flat[index : index + 2]`, repeated `n_repeats` times."""
    vector = SimdVectorType(types.int16, 2 * n_repeats.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _emit_element_pointer(context, builder, array, values[0], values[1], _INT32)
        pair = builder.load(pointer, align=1, typ=_INT32)
        return builder.bitcast(_emit_broadcast(builder, pair, n_repeats.literal_value), context.get_value_type(vector))

    return vector(array, types.intp, n_repeats), generate_code


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to `array.flat[index:]`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _emit_element_pointer(context, builder, array, values[0], values[1], values[2].type)
        builder.store(values[2], pointer, align=1)

    return (types.void(array, types.intp, vector), generate_code) if array.dtype == vector.dtype else None


@intrinsic(prefer_literal=True)
def broadcast_scalar(typing_context: Any, value: Any, n_lanes: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(builder, values[0], n_lanes.literal_value)

    return SimdVectorType(value, n_lanes.literal_value)(value, n_lanes), generate_code


@intrinsic
def cast_vector(typing_context: Any, vector: Any, dtype: Any) -> Any:
    """Convert the lanes to an integer `dtype` or float32, through int32. Values must fit, and are truncated."""
    result = SimdVectorType(dtype.instance_type, vector.n_lanes)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int32_type = ir.VectorType(_INT32, vector.n_lanes)
        value, target = values[0], context.get_value_type(result)
        if vector.is_float:
            value = builder.fptosi(value, int32_type)
        else:
            value = (builder.sext if vector.dtype.signed else builder.zext)(value, int32_type)
        return builder.sitofp(value, target) if result.is_float else builder.trunc(value, target)

    return result(vector, dtype), generate_code


@intrinsic
def multiply_add_pairs(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the int32 lanes `left[2i] * right[2i] + left[2i + 1] * right[2i + 1]` of two int16 vectors."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        products = builder.mul(*(builder.sext(value, ir.VectorType(_INT32, left.n_lanes)) for value in values))
        return builder.add(*(_emit_shuffle(builder, products, list(range(first, left.n_lanes, 2))) for first in (0, 1)))

    return SimdVectorType(types.int32, left.n_lanes // 2)(left, right), generate_code


def _make_lanewise_intrinsic(
    integer_emitter: Callable[..., Any], float_emitter: Callable[..., Any] | None = None
) -> Any:
    def apply_lanewise(typing_context: Any, left: Any, right: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return (float_emitter if float_emitter and left.is_float else integer_emitter)(builder, *values)

        return (left(left, right), generate_code) if left == right else None

    return intrinsic(apply_lanewise)


def _make_select_emitter(compare: Callable[..., Any], relation: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.select(compare(builder, relation, left, right), left, right)


select_min = _make_lanewise_intrinsic(
    _make_select_emitter(ir.IRBuilder.icmp_signed, "<"), _make_select_emitter(ir.IRBuilder.fcmp_ordered, "<")
)
select_max = _make_lanewise_intrinsic(
    _make_select_emitter(ir.IRBuilder.icmp_signed, ">"), _make_select_emitter(ir.IRBuilder.fcmp_ordered, ">")
)


def _register_operator(symbol: Callable[..., Any], operation: Any) -> None:
    @overload(symbol)
    def get_implementation(left: Any, right: Any) -> Any:
        def apply_operation(left: Any, right: Any) -> Any:
            return operation(left, right)

        return apply_operation if isinstance(left, SimdVectorType) else None


_register_operator(operator.add, _make_lanewise_intrinsic(ir.IRBuilder.add, ir.IRBuilder.fadd))
_register_operator(operator.sub, _make_lanewise_intrinsic(ir.IRBuilder.sub, ir.IRBuilder.fsub))
_register_operator(operator.mul, _make_lanewise_intrinsic(ir.IRBuilder.mul, ir.IRBuilder.fmul))
_register_operator(operator.truediv, _make_lanewise_intrinsic(ir.IRBuilder.sdiv, ir.IRBuilder.fdiv))
_register_operator(operator.rshift, _make_lanewise_intrinsic(ir.IRBuilder.ashr))
_register_operator(operator.lshift, _make_lanewise_intrinsic(ir.IRBuilder.shl))


@intrinsic
def interleave_lanes(typing_context: Any, even: Any, odd: Any) -> Any:
    """Return `even[0], odd[0], even[1], odd[1], ...`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        order = [lane + side * even.n_lanes for lane in range(even.n_lanes) for side in (0, 1)]
        return builder.shuffle_vector(*values, ir.Constant(ir.VectorType(_INT32, len(order)), order))

    return SimdVectorType(even.dtype, 2 * even.n_lanes)(even, odd), generate_code


@intrinsic
def compute_sqrt(typing_context: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_intrinsic_call(builder, f"llvm.sqrt.v{vector.n_lanes}f32", values[0].type, values[0])

    return vector(vector), generate_code


@intrinsic
def compare_less_equal(typing_context: Any, vector: Any, limits: Any) -> Any:
    """Return an int64 bit mask whose bit i is `vector[i] <= limits[i]`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.icmp_signed("<=", *values), ir.IntType(vector.n_lanes))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(vector, limits), generate_code


@intrinsic
def count_trailing_zeros(typing_context: Any, bits: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate_code


def _make_reduction_intrinsic(name: str) -> Any:
    def reduce_lanes(typing_context: Any, vector: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _emit_intrinsic_call(builder, f"llvm.vector.reduce.{name}.v{vector.n_lanes}i32", _INT32, values[0])

        return (types.int32(vector), generate_code) if vector.dtype == types.int32 else None

    return intrinsic(reduce_lanes)


reduce_sum = _make_reduction_intrinsic("add")
reduce_min = _make_reduction_intrinsic("smin")
