"""SIMD vectors as Numba values, sized for the host's registers.

A vector is one register (`load`) or several (`load_wide`), with the dtype of its array. It supports
`+ - * /` and `abs`, and scalar operands are broadcast. LLVM selects the instructions, so the same source
targets AVX-512, AVX2 and Arm. An int32 vector holds packed integers or their sums.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

CPU_FEATURES = (
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
).split(",")
REGISTER_BITS = 512 if "+avx512f" in CPU_FEATURES else 256 if "+avx" in CPU_FEATURES else 128
# The micro-kernel needs five wide vectors. AVX2 has 16 registers; AVX-512 and Arm have 32.
REGISTERS_PER_WIDE_VECTOR = 2 if REGISTER_BITS == 256 else 4
WIDE_FLOAT64_LANES = REGISTERS_PER_WIDE_VECTOR * REGISTER_BITS // 64

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")

    @property
    def llvm(self) -> Any:
        if self.dtype == types.int32:
            return ir.VectorType(_INT32, self.lanes)
        return ir.VectorType(ir.FloatType() if self.dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def define_intrinsic(typer: Callable[..., Any]) -> Any:
    return intrinsic(typer)


def _get_vector_type(array: Any, registers: int = 1) -> Vector:
    return Vector(array.dtype, registers * REGISTER_BITS // array.dtype.bitwidth)


def shuffle_lanes(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes))


def _as_vector(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    scalar = context.cast(builder, value, value_type, vector.dtype)
    first = builder.insert_element(ir.Constant(vector.llvm, None), scalar, _INT32(0))
    return shuffle_lanes(builder, first, first, [0] * vector.lanes)


def _broadcast_operands(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    vector = _find_vector_type(signature.args)
    return [_as_vector(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True)]


def _find_vector_type(operand_types: Any) -> Any:
    return next((operand_type for operand_type in operand_types if isinstance(operand_type, Vector)), None)


def _call_intrinsic(builder: Any, name: str, *operands: Any) -> Any:
    vector_type = operands[0].type
    full_name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
    signature = ir.FunctionType(vector_type, [vector_type] * len(operands))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), operands)


def define_lanewise(emit_instructions: Callable[..., Any], operand_types: tuple[Any, ...]) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_instructions(builder, *_broadcast_operands(context, builder, signature, args))

    return _find_vector_type(operand_types)(*operand_types), generate_code


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda left, right: _find_vector_type((left, right)))

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_broadcast_operands(context, builder, signature, args))

    for pair in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *pair)(generate_code)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
type_callable(abs)(lambda _: lambda value: _find_vector_type([value]))
lower_builtin(abs, Vector)(lambda _, builder, __, args: _call_intrinsic(builder, "fabs", *args))


def _get_address(context: Any, builder: Any, array: Any, args: Any, lanes: int) -> Any:
    parts = context.make_array(array)(context, builder, args[0])
    if config.BOUNDSCHECK:
        for index in args[1], builder.add(args[1], args[1].type(lanes - 1)):
            cgutils.do_boundscheck(context, builder, index, parts.nitems)
    return builder.gep(parts.data, [args[1]])


def _define_load(array: Any, vector: Vector) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = _get_address(context, builder, array, args, vector.lanes)
        return builder.load(builder.bitcast(address, vector.llvm.as_pointer()), align=4)

    return vector(array, types.intp), generate_code


@define_intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Load one register from a contiguous array at the flat index `offset`."""
    return _define_load(array, _get_vector_type(array))


@define_intrinsic
def load_wide(_: Any, array: Any, offset: Any) -> Any:
    return _define_load(array, _get_vector_type(array, REGISTERS_PER_WIDE_VECTOR))


def _get_partial_access(context: Any, builder: Any, array: Any, args: Any, vector: Vector) -> tuple[Any, Any]:
    """Return the address and the lane mask for the arguments (array, offset, count)."""
    count = builder.select(
        builder.icmp_signed("<", args[2], _INT64(vector.lanes)), args[2], _INT64(vector.lanes)
    )
    if config.BOUNDSCHECK:
        last = builder.add(args[1], builder.sub(count, _INT64(1)))
        _get_address(context, builder, array, (args[0], last), 1)
    integers = ir.VectorType(ir.IntType(array.dtype.bitwidth), vector.lanes)
    first = builder.insert_element(integers(None), builder.trunc(count, integers.element), _INT32(0))
    counts = shuffle_lanes(builder, first, first, [0] * vector.lanes)
    mask = builder.icmp_signed("<", integers(list(range(vector.lanes))), counts)
    return _get_address(context, builder, array, args, 1), mask


def _call_masked_intrinsic(builder: Any, name: str, vector: Vector, result_type: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result_type, [operand.type for operand in operands])
    full_name = f"llvm.masked.{name}.v{vector.lanes}{vector.llvm.element.intrinsic_name}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), operands)


@define_intrinsic
def load_partial(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """Like `load_wide`, but read at most `count` > 0 elements, and fill the other lanes with 0."""
    vector = _get_vector_type(array, REGISTERS_PER_WIDE_VECTOR)

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address, mask = _get_partial_access(context, builder, array, args, vector)
        operands = address, _INT32(4), mask, vector.llvm(None)
        return _call_masked_intrinsic(builder, "load", vector, vector.llvm, *operands)

    return vector(array, types.intp, types.intp), generate_code


@define_intrinsic
def store_partial(_: Any, array: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Like `store`, but write at most `count` > 0 elements."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        address, mask = _get_partial_access(context, builder, array, args, vector)
        # A masked store is microcoded on some processors, so it is used only where necessary.
        is_full = builder.icmp_signed(">=", args[2], _INT64(vector.lanes))
        with builder.if_else(is_full, likely=True) as (full, partial):
            with full:
                builder.store(args[3], builder.bitcast(address, vector.llvm.as_pointer()), align=4)
            with partial:
                _call_masked_intrinsic(
                    builder, "store", vector, ir.VoidType(), args[3], address, _INT32(4), mask
                )

    return types.void(array, types.intp, types.intp, vector), generate_code


@define_intrinsic
def transpose_block(
    _: Any, source: Any, offset: Any, stride: Any, target: Any, target_offset: Any, target_stride: Any
) -> Any:
    """Copy a square block, one register wide, from `source` to `target` transposed. Indices are flat."""
    vector = _get_vector_type(source)
    n_lanes = vector.lanes

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        def get_row_address(array: Any, arguments: Any, row: int) -> Any:
            value, start, row_stride = arguments
            index = builder.add(start, builder.mul(row_stride, _INT64(row)))
            address = _get_address(context, builder, array, (value, index), n_lanes)
            return builder.bitcast(address, vector.llvm.as_pointer())

        rows = [builder.load(get_row_address(source, args[:3], row), align=4) for row in range(n_lanes)]
        for bit in (1 << power for power in range(n_lanes.bit_length() - 1)):  # swap this bit of row and lane
            low = [lane - bit + n_lanes if lane & bit else lane for lane in range(n_lanes)]
            high = [lane + bit for lane in low]
            rows = [
                shuffle_lanes(builder, rows[row & ~bit], rows[row | bit], high if row & bit else low)
                for row in range(n_lanes)
            ]
        for row, value in enumerate(rows):
            builder.store(value, get_row_address(target, args[3:], row), align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), generate_code


@define_intrinsic
def load_int16(_: Any, array: Any, offset: Any) -> Any:
    """Load int16 values and convert them to one float32 register."""
    vector = Vector(types.float32, REGISTER_BITS // 32)

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = _get_address(context, builder, array, args, vector.lanes)
        address = builder.bitcast(address, ir.VectorType(ir.IntType(16), vector.lanes).as_pointer())
        return builder.sitofp(builder.load(address, align=2), vector.llvm)

    return vector(array, types.intp), generate_code


@define_intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """Load one element at the flat index `offset`, without negative-index wraparound."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_get_address(context, builder, array, args, 1))

    return array.dtype(array, types.intp), generate_code


@define_intrinsic
def store_scalar(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _get_address(context, builder, array, args, 1))

    return types.void(array, types.intp, array.dtype), generate_code


@define_intrinsic
def gather(_: Any, array: Any, start: Any, offsets: Any, offset: Any) -> Any:
    """Load one register whose lane i is `array.flat[start + offsets[offset + i]]`."""
    vector = _get_vector_type(array)

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        result = ir.Constant(vector.llvm, None)
        for lane in range(vector.lanes):
            arguments = args[2], builder.add(args[3], _INT64(lane))
            arguments = (
                args[0],
                builder.add(args[1], builder.load(_get_address(context, builder, offsets, arguments, 1))),
            )
            value = builder.load(_get_address(context, builder, array, arguments, 1))
            result = builder.insert_element(result, value, _INT32(lane))
        return result

    return vector(array, types.intp, offsets, types.intp), generate_code


@define_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line at the flat index `offset`."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = builder.bitcast(_get_address(context, builder, array, args, 1), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [address.type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, _INT32(0), _INT32(2), _INT32(1)])  # read, L2 locality, data cache

    return types.void(array, types.intp), generate_code


@define_intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = _get_address(context, builder, array, args, vector.lanes)
        # Without the fence, LLVM turns a conditional update into a masked store, which is slow on AMD.
        value = (
            args[2] if vector.dtype == types.int32 else _call_intrinsic(builder, "arithmetic.fence", args[2])
        )
        builder.store(value, builder.bitcast(address, vector.llvm.as_pointer()), align=4)

    return types.void(array, types.intp, vector), generate_code


def _define_broadcast(array: Any, value: Any, vector: Vector) -> Any:
    return vector(array, value), lambda context, builder, _, args: _as_vector(
        context, builder, args[1], value, vector
    )


@define_intrinsic
def broadcast(_: Any, array: Any, value: Any) -> Any:
    """Return a register of the array's dtype with `value` in every lane."""
    return _define_broadcast(array, value, _get_vector_type(array))


@define_intrinsic
def broadcast_wide(_: Any, array: Any, value: Any) -> Any:
    return _define_broadcast(array, value, _get_vector_type(array, REGISTERS_PER_WIDE_VECTOR))


@define_intrinsic
def get_lane_count(_: Any, array: Any) -> Any:
    """Return the number of the array's elements per register."""
    return types.intp(array), lambda *_: _INT64(_get_vector_type(array).lanes)


@define_intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z."""
    return define_lanewise(
        lambda builder, *operands: _call_intrinsic(builder, "fmuladd", *operands), (x, y, z)
    )


@define_intrinsic
def to_float(_: Any, integers: Any) -> Any:
    floats = Vector(types.float32, integers.lanes)
    return floats(integers), lambda _, builder, __, args: builder.sitofp(args[0], floats.llvm)


@define_intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return define_lanewise(lambda builder, value: _call_intrinsic(builder, "sqrt", value), (x,))


@define_intrinsic
def split_exponent(_: Any, x: Any) -> Any:
    """Return the largest power of two up to the positive float64 `x`, and its base-2 logarithm."""
    integers = ir.VectorType(_INT64, x.lanes)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.and_(builder.bitcast(args[0], integers), integers([0x7FF << 52] * x.lanes))
        # The biased exponent becomes the low mantissa bits of 2 ** 52.
        shifted = builder.or_(builder.lshr(bits, integers([52] * x.lanes)), integers([0x433 << 52] * x.lanes))
        exponent = builder.fsub(builder.bitcast(shifted, x.llvm), x.llvm([2.0**52 + 1023] * x.lanes))
        return context.make_tuple(builder, signature.return_type, [builder.bitcast(bits, x.llvm), exponent])

    return types.UniTuple(x, 2)(x), generate_code


def _emit_minimum(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, y), x, y)


@define_intrinsic
def minimum(_: Any, x: Any, y: Any) -> Any:
    """Return the lane-wise minimum, or `y` where either operand is NaN."""
    return define_lanewise(_emit_minimum, (x, y))


@define_intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    """Return the lane-wise maximum, or `y` where either operand is NaN."""
    return define_lanewise(
        lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y), (x, y)
    )


@define_intrinsic
def select_less(_: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
    def emit_instructions(builder: Any, x: Any, y: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", x, y), *choices)

    return define_lanewise(emit_instructions, (x, y, then, otherwise))


@define_intrinsic
def mask_less_equal(_: Any, vector: Any, bound: Any) -> Any:
    """Return an integer with bit i set if lane i is at most `bound`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        passed = builder.fcmp_ordered("<=", *_broadcast_operands(context, builder, signature, args))
        return builder.zext(builder.bitcast(passed, ir.IntType(vector.lanes)), _INT64)

    return types.int64(vector, bound), generate_code


@define_intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], cgutils.false_bit)


@define_intrinsic
def popcount(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@define_intrinsic
def shift_lanes(_: Any, previous: Any, vector: Any) -> Any:
    """Shift `vector` up by one lane, and fill lane 0 with the last lane of `previous`."""
    order = range(vector.lanes - 1, 2 * vector.lanes - 1)
    return vector(previous, vector), lambda _, builder, __, args: shuffle_lanes(
        builder, args[0], args[1], order
    )


def _reduce_by_halving(builder: Any, value: Any, combine: Callable[..., Any], min_lanes: int) -> Any:
    while (n_lanes := value.type.count) > min_lanes:
        halves = [
            shuffle_lanes(builder, value, value, range(offset, offset + n_lanes // 2))
            for offset in (0, n_lanes // 2)
        ]
        value = combine(builder, *halves)
    return value


def define_reduction(vector: Vector, combine: Callable[..., Any]) -> Any:
    def generate_code(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.extract_element(_reduce_by_halving(builder, args[0], combine, 1), _INT32(0))

    return vector.dtype(vector), generate_code


@define_intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    return define_reduction(vector, ir.IRBuilder.fadd)


@define_intrinsic
def reduce_min(_: Any, vector: Any) -> Any:
    return define_reduction(vector, _emit_minimum)


@define_intrinsic
def sum_registers(_: Any, wide: Any) -> Any:
    """Add the registers of a wide vector into one register."""
    narrow = _get_vector_type(wide)
    return narrow(wide), lambda _, builder, __, args: _reduce_by_halving(
        builder, args[0], ir.IRBuilder.fadd, narrow.lanes
    )


@functools.cache
def _fit_exp2_coefficients(degree: int) -> list[float]:
    """Return polynomial coefficients for 2 ** -x on [-0.5, 0.5], highest degree first, exact at 0."""
    nodes = 0.5 * np.cos(np.pi * (np.arange(2 * degree) + 0.5) / (2 * degree))
    powers = nodes[:, None] ** np.arange(degree, 0, -1)
    return [*np.linalg.lstsq(powers, np.expm1(-np.log(2) * nodes), rcond=1e-18)[0].tolist(), 1.0]


@define_intrinsic
def exp2_negative(_: Any, x: Any) -> Any:
    """Return 2 ** -x for x > -100, flushed to 0 from 100 (float32) or 960 (float64) to avoid subnormals."""
    bits = x.dtype.bitwidth
    mantissa = 23 if bits == 32 else 52
    degree = 5 if bits == 32 else 11
    cutoff = 100 if bits == 32 else 960
    integers = ir.VectorType(ir.IntType(bits), x.lanes)

    def emit_instructions(builder: Any, value: Any) -> Any:
        def make_constant(number: float) -> Any:
            return ir.Constant(x.llvm, [float(np.dtype(x.dtype.name).type(number))] * x.lanes)

        rounder = make_constant(1.5 * 2**mantissa)
        shifted = builder.fadd(value, rounder)  # its low bits now hold round(value)
        fraction = builder.fsub(value, builder.fsub(shifted, rounder))
        power, *coefficients = map(make_constant, _fit_exp2_coefficients(degree))
        for coefficient in coefficients:
            power = _call_intrinsic(builder, "fmuladd", power, fraction, coefficient)
        exponent = builder.shl(
            builder.bitcast(shifted, integers), ir.Constant(integers, [mantissa] * x.lanes)
        )
        result = builder.bitcast(builder.sub(builder.bitcast(power, integers), exponent), x.llvm)
        return builder.select(
            builder.fcmp_ordered("<", value, make_constant(cutoff)), result, make_constant(0)
        )

    return define_lanewise(emit_instructions, (x,))
