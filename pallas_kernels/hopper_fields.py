"""4-bit weights for `hopper_dots`. There are too many for the ordinary units, so the tensor cores multiply them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.hopper_dequantize import FIELD_BASE, FROM_FIELDS, run_ptx
from pallas_kernels.quantized import FIELD_ZERO, FIELDS, LANES

QUAD = 4  # neighbouring threads, which hold a row of a tensor-core product's left operand and a column of its right
_TILE = 64, 8  # the smallest result of such a product for a block of threads


def widened_field(words: jax.Array, place: int, layout: Any, interpret: bool) -> jax.Array:
    """One of each word's values plus `FIELD_BASE`, in bfloat16."""
    if interpret:
        return (words >> 4 * place & 15).astype(jnp.bfloat16) + (FIELD_BASE - FIELD_ZERO)

    def widen_vector(vector: ir.Value) -> ir.Value:
        return mosaic.utils.vector_concat([run_ptx(FROM_FIELDS[place], pair) for pair in _cut(vector, 2)])

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=plgpu.ShapeDtypeStruct(words.shape, jnp.bfloat16, layout))
    def widen(_: Any, array: Any) -> Any:
        return _array(list(map(widen_vector, array.registers.flat)), array.layout, array.shape)

    return widen(words)


def quad_dots(weights: list[jax.Array], xs: list[jax.Array], layout: Any, interpret: bool) -> jax.Array:
    """`(weight * x).sum(-1)` over all fields, in float32, except that a quad's sums may all end up with one thread.

    weights: [outputs, groups, QUAD, LANES] in `layout`, with an even number of outputs to a thread; xs: the same
    without the outputs. Each quad gives two rows and a column to a product, and keeps the entries where they meet.
    """
    if interpret:
        return (jnp.stack(weights).astype(jnp.float32) * jnp.stack(xs)[:, None]).sum((0, -1))
    shape, depth = weights[0].shape[:3], QUAD * FIELDS * LANES
    result = plgpu.ShapeDtypeStruct(shape, jnp.float32, layout.reduce(3))

    def pairs(arrays: list[Any], output: int) -> list[ir.Value]:
        return [pair for array in arrays for pair in _cut(array.registers.flat[output], 2)]

    @plgpu.inline_mgpu(arg_types=([layout] * FIELDS, [layout.reduce(0)] * FIELDS), return_type=result)
    def multiply(_: Any, weights: list[Any], xs: list[Any]) -> Any:
        layouts, i32, sums = mosaic.MMALayouts(jnp.bfloat16), ir.IntegerType.get_signless(32), []
        zero = mosaic.FragmentedArray.splat(mosaic.c(0, ir.F32Type.get()), _TILE, layouts.acc)
        row, column = (zero.broadcasted_iota(i32, _TILE, axis, layouts.acc, is_signed=False) for axis in (0, 1))
        right = _array(pairs(xs, 0), layouts.rhs, (depth, _TILE[1]))
        for output in range(0, weights[0].registers.size, 2):
            both = zip(pairs(weights, output), pairs(weights, output + 1), strict=True)
            left = _array([pair for two in both for pair in two], layouts.lhs, (_TILE[0], depth))
            kept = (row % _TILE[1] == column).select(mosaic.mma(zero, left, right), zero)
            sums += [arith.addf(*_cut(pair, 1)) for pair in kept.registers.flat]
        return _array(sums, layout.reduce(3).to_mgpu(), shape)

    return multiply(weights, xs)


def _cut(vector: Any, length: int) -> list[ir.Value]:
    starts = range(0, vector.type.shape[0], length)
    return [mosaic.utils.vector_slice(vector, slice(start, start + length)) for start in starts]


def _array(registers: list[ir.Value], layout: Any, shape: tuple[int, ...]) -> Any:
    arranged = np.array(registers, object).reshape(layout.registers_shape(shape))
    return mosaic.FragmentedArray(_registers=arranged, _layout=layout, _is_signed=None)
