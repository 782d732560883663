"""Pieces that the Mosaic GPU kernels share."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.norm import Norm

Ref = Any  # Pallas has no public type for a kernel's references

NUM_SMS = 132
SMEM_BYTES = 227 * 1024
WGMMA_ROWS = 64
SWIZZLE = 64  # bfloat16 values in a 128-byte swizzled row
PAGE = 64

ROWS = plgpu.Layout.WGMMA.reduce(1)  # a value for each row of an accumulator
COLUMNS = plgpu.Layout.WGMMA.reduce(0)
TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED  # of a matrix that lies transposed in memory
# For elementwise work on a few rows: tiles of 8 x 32, in which each half warp has a row, two values a thread.
LINES = plgpu.Layout.TILED(plgpu.Tiling(((8, 32), (2, 32), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def launch(body: Callable[..., None], name: str, *, interpret: bool, **options: Any) -> Callable[..., Any]:
    return plgpu.kernel(
        body,
        kernel_name=name,
        # With Lane semantics every layout is spelled out, and none has to be searched for at start-up.
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        **options,
    )


def tiles(*shape: int, dtype: Any = jnp.bfloat16) -> Any:
    """Shared memory in the layout that the tensor cores read."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(128, shape[-1] * itemsize)
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def strided(length: int) -> Any:
    """The layout that spreads a vector evenly over a warpgroup's 128 threads."""
    return plgpu.Layout.WG_STRIDED((length,), vec_size=math.gcd(length // 128, 8))


def load(ref: Ref, layout: Any = plgpu.Layout.WGMMA) -> jax.Array:
    """A load that is too small for bank conflicts to matter, or that comes from global memory."""
    return plgpu.load(ref, layout=layout, optimized=False)


def pad_to(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % multiple if index == axis else 0) for index, size in enumerate(x.shape)])


def pad_rows(x: jax.Array, tile_rows: int, interpret: bool) -> jax.Array:
    """Makes [..., rows, columns] fit for copies of `tile_rows` rows.

    The copy engine clips a tile at the array's edge, given under 8 rows or a multiple of 8. The interpreter does not.
    """
    return pad_to(x, x.ndim - 2, tile_rows if interpret else 1 if x.shape[-2] < 8 else 8)


def filled(shape: tuple[int, ...], value: float, layout: Any = plgpu.Layout.WGMMA) -> jax.Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def spread(vector: Any, shape: tuple[int, ...], axis: Any, layout: Any = plgpu.Layout.WGMMA) -> jax.Array:
    """Broadcasts a vector that runs along `axis` of an accumulator, or an array that runs along a tuple of axes."""
    axes = axis if isinstance(axis, tuple) else (axis,)
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, axes), layout)


def divide(a: Any, b: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for numbers that are not negative, without Python's fix-ups of the sign."""
    return jax.lax.div(a, jnp.int32(b)), jax.lax.rem(a, jnp.int32(b))


def product(a: Any, b: Ref) -> jax.Array:
    """`a @ b` on the tensor cores, awaited."""

    def multiply(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def store_transposed(value: jax.Array, staging: Ref, destination: Ref) -> None:
    """Writes an accumulator [columns, rows] to global memory [rows, columns], through `staging` of that shape."""
    staging.transpose((1, 0))[...] = plgpu.layout_cast(value.astype(staging.dtype), TRANSPOSED)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, destination)


def begin_adding(acc: Ref, addend: jax.Array, a: Any, b: Ref, interpret: bool) -> Callable[[], jax.Array]:
    """Starts `addend + a @ b` in a fresh accumulator, and returns the function that awaits the result."""
    if interpret:  # the interpreter can't set an accumulator, nor take `a` from registers
        result = addend + jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)
        plgpu.commit_smem()  # orders these plain reads before the next copies
        return lambda: result
    acc[...] = addend
    plgpu.wgmma(acc, a, b)
    return lambda: acc[...]


def await_normed(tile: Ref, arrived: Ref, norm: Norm | None) -> jax.Array:
    """The rows of a tile that is on its way, normed, in float32. `norm.weight` is a reference."""
    gain = norm.gain(load(norm.weight, LINES.reduce(0))) if norm else None
    plgpu.barrier_wait(arrived)
    x = load(tile, LINES).astype(jnp.float32)
    return (
        x * spread(norm.shrink((x * x).sum(axis=1)), x.shape, 0, LINES) * spread(gain, x.shape, 1, LINES) if norm else x
    )


def slots_from(slots: Ref, first: Any, count: int) -> list[tuple[Any, jax.Array]]:
    """For `count` tokens from `first` on: whether each exists, and its slot. The loads share one latency."""
    tokens = [first + offset for offset in range(min(count, slots.shape[0]))]
    return [(token < slots.shape[0], slots[jnp.minimum(token, slots.shape[0] - 1)]) for token in tokens]


def scatter_lines(lines: Ref, destination: Ref, places: list[tuple[Any, jax.Array]]) -> None:
    """Starts copying each freshly written row of `lines` to its place, from `slots_from`."""
    plgpu.commit_smem()
    for row, (exists, slot) in enumerate(places):
        pl.when(exists)(partial(plgpu.copy_smem_to_gmem, lines.at[row], destination.at[slot]))
