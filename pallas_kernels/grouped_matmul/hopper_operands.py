"""What the grouped matmuls for few rows take, and where each tile finds its weights."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels import hopper_support as hopper
from pallas_kernels.hopper_stream import Term
from pallas_kernels.quantized import QuantizedArray


class Operands(NamedTuple):
    """Arrays, or in a kernel their references. `hopper_streaming.grouped_matmul` gives their meanings."""

    x: Any
    weights: Any
    groups: Any
    shared: Any
    norm: Any
    bias: Any
    scales: Any
    residual: Any

    @property
    def routed(self) -> int:
        """The tiles that `weights` serve."""
        return (self.weights if self.groups is None else self.groups).shape[0]

    @property
    def tiles(self) -> int:
        return self.routed + (0 if self.shared is None else self.shared.size // math.prod(self.weights.shape[1:]))

    def x_index(self, tile: Any) -> Any:
        """All tiles may share one x."""
        return tile if self.x.shape[0] > 1 else 0

    def scale(self, tile: Any) -> Any:
        """In a kernel: a tile's entry of `scales`, which for a single row is a scalar. Shared tiles get 1."""
        own = self.scales.at[jnp.minimum(tile, self.routed - 1)]
        return jnp.where(tile < self.routed, own[0] if own.shape == (1,) else hopper.load(own, hopper.COLUMNS), 1.0)

    def term(self, tile: Any, rows: int, column: Any, strip: int, parts: int, summed: bool) -> Term:
        """In a kernel: a tile's product for `strip` outputs from `column` on, in each of `parts` (gate and up)."""
        routed, (count, height, inputs) = self.routed, self.weights.shape
        own, outputs = jnp.minimum(tile, routed - 1), height // parts
        group = own if self.groups is None else self.groups[own]
        strips = [_strip(self.weights, group, pl.ds(part * outputs + column, strip)) for part in range(parts)]
        places = [((tile < routed) & (group >= 0) & (group < count), strips)]
        if self.shared is not None and summed:
            span = pl.ds((tile - routed) * inputs, inputs)
            places.append((tile >= routed, [self.shared.at[pl.ds(column, strip), span]]))
        elif self.shared is not None:
            starts = [(part * (self.tiles - routed) + tile - routed) * outputs + column for part in range(parts)]
            places.append((tile >= routed, [self.shared.at[pl.ds(start, strip)] for start in starts]))
        return Term(self.x.at[self.x_index(tile), pl.ds(0, rows)], places)


def _strip(weights: Any, group: Any, rows: Any) -> Any:
    """Some rows of one matrix of a stack of references."""
    if not isinstance(weights, QuantizedArray):
        return weights.at[group, rows]
    scales, zeros = (None if grid is None else grid.at[group, :, rows] for grid in (weights.scales, weights.zeros))
    return QuantizedArray(weights.values.at[group, rows], scales, zeros)
