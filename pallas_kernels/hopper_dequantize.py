"""Low-bit weights for `hopper_stream`. They reach shared memory as they are, and become bfloat16 in registers."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_kernels import hopper_support as hopper
from pallas_kernels.hopper_support import NUM_SMS, ROWS, SWIZZLE, WGMMA_ROWS, Ref
from pallas_kernels.quantized import FIELD_ZERO, FIELDS, FP8, QuantizedArray, unpack

# Each makes two bfloat16 values. A field becomes the mantissa of 128, where that counts in ones.
FROM_FIELDS = [
    f"{{ .reg .b32 t; shr.u32 t, $1, {4 * place}; lop3.b32 $0, t, 0x000F000F, 0x43004300, 0xEA; }}"
    for place in range(FIELDS)
]
FIELD_BASE = 128 + FIELD_ZERO  # what a 0 becomes
# Hopper can't convert FP8 to bfloat16. The sign, exponent and mantissa move into place, and 2 ** 120 mends the bias.
_FROM_FP8 = """{ .reg .b32 t, u; cvt.u32.u16 t, $1; prmt.b32 t, t, 0, 0x9180; shl.b32 t, t, 4;
and.b32 t, t, 0x87F087F0; mov.b32 u, 0x7B807B80; mul.rn.bf16x2 $0, t, u; }"""


@dataclass(frozen=True)
class LowBitWeights:
    """Takes the place of `hopper_stream.PlainWeights`.

    like: the weights, of which only shapes and dtypes are used. Unless `scaled`, their scales are left to the caller.
    """

    like: QuantizedArray
    scaled: bool
    interpret: bool

    bytes_in_flight = 8 * 2**20  # measured, like the other figures here

    @property
    def copies(self) -> int:
        return 1 + len(self._grids(self.like))

    def depth(self, strips: int, height: int, rows: int, inputs: int) -> int:
        """Whole groups or an equal part of one, in the widest swizzled rows that the inputs allow."""
        # With three blocks to an SM, two short stages each beat the one full one that there is room for.
        crowded = rows == 8 and 2 * NUM_SMS < strips <= 3 * NUM_SMS and height * self._bytes(256) > 16 * 1024
        group, most = self.like.group_size, 128 if crowded or rows > 64 else 256
        sizes = [size for size in range(SWIZZLE, most + 1, SWIZZLE) if inputs % size == 0]
        sizes = [size for size in sizes if size % group == 0 or group % size == 0]
        return max(sizes, key=lambda size: (self._swizzle(size), size))

    def blocks(self, rows: int, inputs: int, terms: int, normed: bool) -> int:
        """One block keeps up with its SM's share of the memory bus in 8 bits, but not in 4, nor with a norm."""
        if self.like.lanes:
            return 256 if rows > 8 else 600 if normed else 400
        return 300 if normed else 144

    def least_stages(self, strips: int) -> int:
        """A block that is dequantizing should have its next copy under way, unless that costs the launch a wave."""
        return 2 if self.like.lanes or strips > 3 * NUM_SMS else 1

    def normed_at_once(self, depth: int) -> int:
        return depth

    def stage_bytes(self, height: int, depth: int) -> int:
        entry = sum(grid.dtype.itemsize for grid in self._grids(self.like))
        return height * (self._bytes(depth) + entry * self._groups(depth))

    def scratch(self, stages: int, height: int, parts: int, depth: int) -> Any:
        shape = stages, parts, self._groups(depth), height // parts
        return (
            hopper.tiles(stages, height, self._words(depth), dtype=self.like.values.dtype),
            [plgpu.SMEM(shape, grid.dtype) for grid in self._grids(self.like)],
            hopper.tiles(height, SWIZZLE) if self.interpret else None,
        )

    def fetch(self, strip: QuantizedArray, part: int, chunk: Any, depth: int, smem: Any, slot: Any) -> list[Any]:
        (values, grids, _), height, words = smem, strip.values.shape[0], self._words(depth)
        first, groups = hopper.divide(chunk * depth, self.like.group_size)[0], self._groups(depth)
        copies = [(strip.values.at[:, pl.ds(chunk * words, words)], values.at[slot, pl.ds(part * height, height)])]
        for grid, place in zip(self._grids(strip), grids, strict=True):
            copies.append((grid.at[pl.ds(first, groups)], place.at[slot, part]))
        return copies

    def multiply(self, acc: Ref, smem: Any, slot: Any, x: Ref) -> None:
        values, grids, staging = smem
        depth, piece = x.shape[1], self._words(SWIZZLE)
        run = self._swizzle(depth) // values.dtype.itemsize

        @functools.cache
        def of_group(group: int) -> list[jax.Array]:
            """Its scales, and if it has zero points, what to take off its widened values. Each is [height]."""
            parts = ([hopper.load(grid.at[slot, part, group], ROWS) for part in range(grid.shape[1])] for grid in grids)
            scales, *zeros = (jnp.concatenate(vectors).astype(jnp.float32) for vectors in parts)
            return [vector.astype(x.dtype) for vector in (scales, *(zero + self._base for zero in zeros))]

        for start in range(0, self._words(depth), run):
            words = plgpu.load(values.at[slot, :, pl.ds(start, run)], layout=plgpu.Layout.WGMMA)
            for offset in range(0, run, piece):
                column = (start + offset) // piece * SWIZZLE
                weights = self._dequantized(words[:, offset : offset + piece], column, of_group)
                if self.interpret:  # the interpreter can't take an operand from registers
                    staging[...] = weights
                    plgpu.commit_smem()
                    weights = staging
                plgpu.wgmma(acc, weights, x.at[:, pl.ds(column, SWIZZLE)].transpose((1, 0)))
                plgpu.wgmma_wait(0 if self.interpret else 1)  # the next piece is made while this one multiplies
        plgpu.commit_smem()  # orders these plain reads before the next copies

    def _dequantized(self, words: jax.Array, column: int, of_group: Callable[[int], list[jax.Array]]) -> jax.Array:
        """The 64 inputs from `column` of a stage on."""
        weights, base = self._widened(words), self._base
        if not self.scaled:
            return weights - base if base else weights
        size, pieces = math.gcd(self.like.group_size, SWIZZLE), []
        for start in range(0, SWIZZLE, size):
            piece = weights[:, start : start + size]
            scales, *zeros = of_group((column + start) // self.like.group_size)
            if zeros:
                piece -= hopper.spread(zeros[0], piece.shape, 0)
            elif base:
                piece -= base
            pieces.append(piece * hopper.spread(scales, piece.shape, 0))
        return jnp.concatenate(pieces, axis=1)

    def _widened(self, words: jax.Array) -> jax.Array:
        """The values, exactly, plus `_base`."""
        if self.interpret:
            return unpack(words, self.like.lanes).astype(jnp.bfloat16) + self._base
        if self.like.lanes:
            return _convert(words, FROM_FIELDS)
        return _convert(words, [_FROM_FP8]) if words.dtype == FP8 else words.astype(jnp.bfloat16)

    @property
    def _base(self) -> int:
        return FIELD_BASE if self.like.lanes else 0

    def _grids(self, weight: QuantizedArray) -> list[Any]:
        return [grid for grid in (weight.scales, weight.zeros) if self.scaled and grid is not None]

    def _groups(self, depth: int) -> int:
        return max(1, depth // self.like.group_size)

    def _words(self, inputs: int) -> int:
        return inputs // FIELDS if self.like.lanes else inputs

    def _bytes(self, inputs: int) -> int:
        return self._words(inputs) * self.like.values.dtype.itemsize

    def _swizzle(self, depth: int) -> int:
        return math.gcd(128, self._bytes(depth))


def run_ptx(program: str, pair: ir.Value) -> ir.Value:
    """Runs a piece of PTX on a register with two values."""
    bits = mosaic.utils.bitwidth(pair.type)
    operand = mosaic.utils.bitcast(pair, ir.IntegerType.get_signless(bits))
    out: Any = llvm.inline_asm(ir.IntegerType.get_signless(32), [operand], program, "=r,r" if bits == 32 else "=r,h")
    return mosaic.utils.bitcast(out, ir.VectorType.get((2,), ir.BF16Type.get()))


def _convert(words: jax.Array, programs: list[str]) -> jax.Array:
    """Runs each piece of PTX on each thread's pairs. Every 8 columns give 8 of bfloat16 for each program in turn."""
    layout = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct((len(words), words.shape[1] * len(programs)), jnp.bfloat16, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def convert(_: Any, array: Any) -> Any:
        runs = (np.frompyfunc(functools.partial(run_ptx, program), 1, 1) for program in programs)
        registers = np.stack([run(array.registers) for run in runs], axis=2)
        shape = len(words) // WGMMA_ROWS, -1, *array.registers.shape[2:]
        return mosaic.FragmentedArray(_registers=registers.reshape(shape), _layout=array.layout, _is_signed=None)

    return convert(words)
