"""The grouped matmul for a single row, with everything that can ride along in the same launch."""

from functools import partial
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels import hopper_support as hopper
from pallas_kernels.activations import ACTIVATIONS
from pallas_kernels.grouped_matmul.hopper_operands import Operands
from pallas_kernels.hopper_dots import GROUPS, OUTPUTS, TEAM, Dots
from pallas_kernels.hopper_support import Ref


def grouped_matmul(operands: Operands, dots: Dots, activation: str | None, summed: bool, out_dtype: Any) -> jax.Array:
    """As in `hopper_streaming`, which calls it."""
    parts = 2 if activation else 1
    outputs, strip = operands.weights.shape[1] // parts, dots.shape[OUTPUTS] // parts
    out_tiles = 1 if summed else operands.tiles

    def kernel(refs: Operands, out: Ref) -> None:
        out_tile, column = jax.lax.axis_index("tile"), jax.lax.axis_index("strip") * strip
        columns, norm, sums = pl.ds(column, strip), refs.norm, dots.no_sums()

        def add_tile(tile: Any, sums: jax.Array) -> jax.Array:
            x, places = refs.term(tile, 1, column, strip, parts, summed)
            for there, weights in places:
                sums = jax.lax.cond(there, partial(dots.add, x, weights, norm), lambda sums: sums, sums)
            return sums

        # What the end needs is asked for first, so that it has arrived by then.
        bias = 0 if refs.bias is None else hopper.load(refs.bias.at[columns], dots.layout(OUTPUTS))
        residual = 0 if refs.residual is None else hopper.load(refs.residual.at[0, columns], dots.layout(OUTPUTS))
        scale = 1 if refs.scales is None else refs.scale(out_tile)

        sums = jax.lax.fori_loop(0, refs.tiles, add_tile, sums) if summed else add_tile(out_tile, sums)
        y = sums.sum(TEAM).sum(GROUPS)
        if norm:  # dividing by the root mean square commutes with the product
            x = hopper.load(refs.x.at[refs.x_index(out_tile), 0], hopper.strided(dots.inputs)).astype(y.dtype)
            y *= norm.shrink((x * x).sum())
        y += bias
        if activation:
            y = ACTIVATIONS[activation](y[:strip]) * y[strip:]
        out[out_tile, 0, columns] = (y * scale + residual).astype(out.dtype)

    return hopper.launch(
        kernel,
        "row_matmul",
        interpret=dots.interpret,
        out_type=jax.ShapeDtypeStruct((out_tiles, 1, outputs), out_dtype),
        grid=(out_tiles, outputs // strip),
        grid_names=("tile", "strip"),
    )(operands)
