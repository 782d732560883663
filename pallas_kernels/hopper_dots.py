"""The core of a product with one row: each thread loads 16 bytes of weights at a time, straight into its registers.

Nothing waits for a tensor map or a cluster, and blocks are so small that they spread evenly over the chip. Arrays have
some of the axes [outputs, groups of inputs, a group's threads, a thread's values].
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper_support as hopper
from pallas_kernels.hopper_dequantize import FIELD_BASE
from pallas_kernels.hopper_fields import QUAD, quad_dots, widened_field
from pallas_kernels.hopper_support import Ref
from pallas_kernels.norm import Norm
from pallas_kernels.quantized import FIELDS, QuantizedArray, Weight

THREADS, WARP, LOAD_BYTES = 128, 32, 16
MOST_UNROLLED = 32
OUTPUTS, GROUPS, TEAM, VALUES = range(4)


class _Choice(NamedTuple):
    across: int  # outputs that a block's threads are spread over; the rest of them lie along the inputs
    own: int  # outputs that each thread works on
    unrolled: bool


def _choices(bits: int, height: int, inputs: int, parts: int, summed: bool) -> tuple[list[_Choice], float]:
    """Measured, and best first; and the share of the inputs that one may read twice in its last step.

    Wide steps keep most bytes in flight. But the fewer bits a weight has, the more outputs must share each input that
    a thread loads, and the more it costs to repeat some.
    """
    if bits == 16:
        return [_Choice(across, 2 * parts, True) for across in (1, 2, 4)], 0.5
    if bits == 8:
        wide, narrow = _Choice(1, 4 * parts, summed), _Choice(4, 2, parts == 1)
        if inputs > 6144:  # so many narrow steps would spill registers
            return [wide], 1
        return [narrow] if height * inputs < 2**25 and inputs <= 4096 else [wide, narrow], 0.15
    if height >= 4 * inputs:
        return [_Choice(8, 4, False)], 1
    return [_Choice(across, 4, across > 2) for across in (2, 4, 8)], 0.25


@dataclass(frozen=True)
class Dots:
    """Computes, for a strip of weights, each thread's part of `weights @ (x * gains)`."""

    inputs: int
    vector: int  # stored values in a load
    fields: int  # inputs in each of them
    team: int  # threads that share a group
    choice: _Choice
    interpret: bool

    @classmethod
    def plan(cls, weights: Weight, tiles: int, parts: int, summed: bool, interpret: bool) -> "Dots | None":
        """None for weights that are left to `hopper_stream`, which is also the faster for a sum of 4-bit experts."""
        inputs = weights.shape[2]
        values, group, zeros = weights, inputs, None
        if isinstance(weights, QuantizedArray):
            values, group, zeros = weights.values, weights.group_size, weights.zeros
        vector, fields = LOAD_BYTES // values.dtype.itemsize, inputs // values.shape[2]
        run = vector * fields
        team = QUAD if group == inputs and zeros is None else group // run
        served = team == QUAD and not summed if fields > 1 else team in (QUAD, 2 * QUAD) and zeros is None
        if not served or inputs % THREADS:
            return None

        choices, waste = _choices(8 * LOAD_BYTES // run, tiles * weights.shape[1], inputs, parts, summed)
        widths = {choice: THREADS // choice.across * run for choice in choices}
        fitting = [choice for choice in choices if widths[choice] <= inputs]
        thrifty = [choice for choice in fitting if -inputs % widths[choice] <= waste * inputs] or fitting[-1:]
        return cls(inputs, vector, fields, team, thrifty[0], interpret) if thrifty else None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of the weights in a step."""
        return self.choice.across * self.choice.own, THREADS // (self.choice.across * self.team), self.team, self.vector

    def layout(self, *axes: int) -> Any:
        """Of an array with these axes. With 4-bit weights, a warp spans the outputs and so loads fewer inputs."""
        in_warp = self.choice.across if self.fields > 1 else 1
        warp = in_warp, WARP // (in_warp * self.team), self.team, self.vector
        tiling = plgpu.Tiling(((self.choice.across, *self.shape[1:]), warp, (self.vector,)))
        whole = mosaic.TiledLayout(tiling, (-9, -8), (-5, -4, -3), -1, _check_canonical=False).canonicalize()
        layout = plgpu.Layout.TILED(whole.tiling, whole.warp_dims, whole.lane_dims, whole.vector_dim)
        others = tuple(axis for axis in range(4) if axis not in axes)
        return layout.reduce(others) if others else layout

    def no_sums(self) -> jax.Array:
        return hopper.filled(self.shape[:3], 0, self.layout(OUTPUTS, GROUPS, TEAM))

    def add(self, x: Ref, parts: list[Any], norm: Norm | None, sums: jax.Array) -> jax.Array:
        """Adds a product to `sums`. x: [1, inputs]; parts: strips [outputs, inputs] that get stacked."""
        (_, at_once, team, vector), low_bit = self.shape, isinstance(parts[0], QuantizedArray)
        groups, scaled_last = self.inputs // (team * self.fields * vector), low_bit and parts[0].scales.shape[0] == 1
        stored = [part.values if low_bit else part for part in parts]

        def add_step(step: Any, sums: jax.Array) -> jax.Array:
            start = jnp.minimum(step * at_once, groups - at_once)  # a last step that would be short starts early

            def by_field(row: Ref) -> list[jax.Array]:
                return [self._load(row, start, self.fields, field) for field in range(self.fields)]

            def by_group(grids: list[Ref]) -> jax.Array:
                spans = [grid.at[pl.ds(start, at_once)].transpose((1, 0)) for grid in grids]
                return self._stacked(spans, OUTPUTS, GROUPS)

            values = jnp.concatenate([self._load(ref, start, 1, 0) for ref in stored])
            xs = [field.astype(x.dtype if self.fields > 1 else jnp.float32) for field in by_field(x.at[0])]
            if norm:
                gains = by_field(norm.weight)
                xs = [field * norm.gain(gain, field.dtype) for field, gain in zip(xs, gains, strict=True)]
            zeros = by_group([part.zeros for part in parts]) if low_bit and parts[0].zeros is not None else None
            y = self._dots(values, zeros, xs)
            if low_bit and not scaled_last:
                y *= self._spread(by_group([part.scales for part in parts]), y, OUTPUTS, GROUPS)
            if groups % at_once:
                group = plgpu.broadcasted_iota(jnp.int32, y.shape, GROUPS, layout=self.layout(OUTPUTS, GROUPS, TEAM))
                y = jnp.where(start + group >= step * at_once, y, 0)
            return sums + y

        factors = self._stacked([part.scales.at[0] for part in parts], OUTPUTS) if scaled_last else None
        steps = pl.cdiv(groups, at_once)
        unroll = self.choice.unrolled and steps <= MOST_UNROLLED
        y = jax.lax.fori_loop(0, steps, add_step, self.no_sums(), unroll=unroll)
        return sums + (y if factors is None else y * self._spread(factors, y, OUTPUTS))

    def _load(self, ref: Ref, start: Any, fields: int, field: int) -> jax.Array:
        """A step's part of ref [inputs] or [outputs, inputs], from group `start` on: one of each run's `fields`."""
        (_, at_once, team, vector), size = self.shape, self.team * fields * self.vector
        window = ref.at[..., pl.ds(start * size, at_once * size)]
        shape = *ref.shape[:-1], at_once, team, fields, vector
        if self.interpret:  # the interpreter can't reshape a reference
            return window[...].reshape(shape)[..., field, :]
        return hopper.load(window.reshape(shape).at[..., field, :], self.layout(*range(5 - len(shape), 4)))

    def _stacked(self, refs: list[Ref], *axes: int) -> jax.Array:
        return jnp.concatenate([hopper.load(ref, self.layout(*axes)) for ref in refs]).astype(jnp.float32)

    def _dots(self, values: jax.Array, zeros: jax.Array | None, xs: list[jax.Array]) -> jax.Array:
        if self.fields == 1:
            if values.dtype == jnp.int8:  # converts faster by way of bfloat16
                values = values.astype(jnp.bfloat16)
            return (values.astype(jnp.float32) * self._spread(xs[0], values, GROUPS, TEAM, VALUES)).sum(VALUES)
        base: Any = FIELD_BASE
        if zeros is not None:
            base = self._spread((zeros + FIELD_BASE).astype(jnp.bfloat16), values, OUTPUTS, GROUPS)
        layout = self.layout(OUTPUTS, GROUPS, TEAM, VALUES)
        weights = [widened_field(values, place, layout, self.interpret) - base for place in range(FIELDS)]
        return quad_dots(weights, xs, layout, self.interpret)

    def _spread(self, array: jax.Array, like: jax.Array, *axes: int) -> jax.Array:
        return hopper.spread(array, like.shape, axes, self.layout(*range(like.ndim)))
