"""SIMD dot products and minima of the bytes or int16 values packed in each 32-bit lane (x86 only).

With VNNI, an accumulator lane is one int32 sum. Without it, a lane is two int16 sums, of bytes 0-1 and of
bytes 2-3, which `widen_sums` adds. The int16 additions wrap, so only their final values must be in range.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from inlier._core.simd import (
    CPU_FEATURES,
    REGISTER_BITS,
    define_intrinsic,
    define_lanewise,
    define_reduction,
    shuffle_lanes,
)

if REGISTER_BITS == 512:
    HAS_BYTE_DOT_PRODUCT = "+avx512bw" in CPU_FEATURES
    HAS_VNNI = "+avx512vnni" in CPU_FEATURES
    _BYTE_DOT_INTRINSIC = "llvm.x86.avx512.pmaddubs.w.512"
    _INT16_DOT_INTRINSIC = "llvm.x86.avx512.pmaddw.d.512"
else:
    HAS_BYTE_DOT_PRODUCT = "+avx2" in CPU_FEATURES
    HAS_VNNI = "+avxvnni" in CPU_FEATURES
    _BYTE_DOT_INTRINSIC = "llvm.x86.avx2.pmadd.ub.sw"
    _INT16_DOT_INTRINSIC = "llvm.x86.avx2.pmadd.wd"
ACCUMULATOR_DTYPE = np.dtype(np.int32 if HAS_VNNI else np.int16)

_INT8_REGISTER, _INT16_REGISTER, _INT32_REGISTER = (
    ir.VectorType(ir.IntType(bits), REGISTER_BITS // bits) for bits in (8, 16, 32)
)


def _call_intrinsic(builder: Any, name: str, result_type: Any, operand_type: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result_type, [operand_type] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, [builder.bitcast(operand, operand_type) for operand in operands])


def _define_per_register(emit_register: Callable[..., Any], operand_types: tuple[Any, ...]) -> Any:
    """Define an intrinsic on wide int32 vectors that applies `emit_register` to each register."""

    def emit_instructions(builder: Any, *wide: Any) -> Any:
        lane_ranges = itertools.batched(range(wide[0].type.count), _INT32_REGISTER.count, strict=True)
        parts = [
            emit_register(builder, *(shuffle_lanes(builder, operand, operand, lanes) for operand in wide))
            for lanes in lane_ranges
        ]
        while len(parts) > 1:
            lane_indices = range(2 * parts[0].type.count)
            pairs = itertools.batched(parts, 2, strict=True)
            parts = [shuffle_lanes(builder, *pair, lane_indices) for pair in pairs]
        return parts[0]

    return define_lanewise(emit_instructions, operand_types)


def _emit_products(builder: Any, accumulator: Any, *factors: Any) -> Any:
    if HAS_VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{REGISTER_BITS}"
        return _call_intrinsic(builder, name, _INT32_REGISTER, _INT32_REGISTER, accumulator, *factors)
    products = _call_intrinsic(builder, _BYTE_DOT_INTRINSIC, _INT16_REGISTER, _INT8_REGISTER, *factors)
    sums = builder.add(builder.bitcast(accumulator, _INT16_REGISTER), products)
    return builder.bitcast(sums, _INT32_REGISTER)


def _emit_minima(builder: Any, accumulator: Any, *words: Any) -> Any:
    x, y = (builder.bitcast(operand, _INT8_REGISTER) for operand in words)
    minima = builder.select(builder.icmp_unsigned("<", x, y), x, y)
    return _emit_products(builder, accumulator, minima, _INT8_REGISTER([1] * _INT8_REGISTER.count))


def _emit_int16_products(builder: Any, totals: Any, *factors: Any) -> Any:
    products = _call_intrinsic(builder, _INT16_DOT_INTRINSIC, _INT32_REGISTER, _INT16_REGISTER, *factors)
    return builder.add(totals, products)


def _emit_widening(builder: Any, accumulator: Any, totals: Any) -> Any:
    if HAS_VNNI:
        return builder.add(accumulator, totals)
    return _emit_int16_products(builder, totals, accumulator, _INT16_REGISTER([1] * _INT16_REGISTER.count))


@define_intrinsic
def add_products(_: Any, accumulator: Any, packed: Any, word: Any) -> Any:
    """Add to `accumulator` the products of the unsigned bytes in `packed` and the signed bytes in `word`.

    Without VNNI, the sum of two adjacent products saturates at the limits of int16.
    """
    return _define_per_register(_emit_products, (accumulator, packed, word))


@define_intrinsic
def add_minima(_: Any, accumulator: Any, packed: Any, word: Any) -> Any:
    """Add to `accumulator` the minima of the unsigned bytes in `packed` and in `word`."""
    return _define_per_register(_emit_minima, (accumulator, packed, word))


@define_intrinsic
def widen_sums(_: Any, accumulator: Any, totals: Any) -> Any:
    """Return the int32 `totals` plus the sums in each lane of `accumulator`."""
    return _define_per_register(_emit_widening, (accumulator, totals))


@define_intrinsic
def add_int16_products(_: Any, totals: Any, x: Any, y: Any) -> Any:
    """Add to the int32 `totals` the products of the two int16 values in each lane of `x` and `y`."""
    return _define_per_register(_emit_int16_products, (totals, x, y))


@define_intrinsic
def reduce_integer_sum(_: Any, totals: Any) -> Any:
    return define_reduction(totals, ir.IRBuilder.add)
