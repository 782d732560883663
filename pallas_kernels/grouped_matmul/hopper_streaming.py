"""The grouped matmul for few rows, with everything that can ride along in the same launch."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hopper_support as hopper
from pallas_kernels.activations import ACTIVATIONS
from pallas_kernels.grouped_matmul import hopper_row
from pallas_kernels.grouped_matmul.hopper_operands import Operands
from pallas_kernels.hopper_dequantize import LowBitWeights
from pallas_kernels.hopper_dots import Dots
from pallas_kernels.hopper_stream import Stream, Term
from pallas_kernels.hopper_support import NUM_SMS, ROWS, TRANSPOSED, Ref
from pallas_kernels.norm import Norm
from pallas_kernels.quantized import QuantizedArray, Weight


@jax.jit(static_argnames=("activation", "summed", "out_dtype", "interpret"))
def grouped_matmul(
    x: jax.Array,
    weights: Weight,
    groups: jax.Array | None,
    *,
    shared: jax.Array | None = None,
    norm: Norm | None = None,
    bias: jax.Array | None = None,
    activation: str | None = None,
    scales: jax.Array | None = None,
    summed: bool = False,
    residual: jax.Array | None = None,
    out_dtype: Any = jnp.bfloat16,
    interpret: bool,
) -> jax.Array:
    """With no `groups`, tile i takes `weights[i]`. The options apply in the order in which they are listed.

    shared: a wide projection that serves as more tiles after the groups', cut along its outputs (if `summed`, its
    inputs). They are not scaled, and go only with plain weights.
    bias: [outputs]; scales: [tiles, rows]; `summed` adds all tiles into one; residual: [rows, outputs].
    A single row goes to `hopper_row`, if that serves its weights.
    """
    operands = Operands(x, weights, groups, shared, norm, bias, scales, residual)
    (_, rows, inputs), parts = x.shape, 2 if activation else 1
    outputs, (out_tiles, terms) = weights.shape[1] // parts, (1, operands.tiles) if summed else (operands.tiles, 1)
    if rows == 1 and (dots := Dots.plan(weights, out_tiles, parts, summed, interpret)):
        return hopper_row.grouped_matmul(operands, dots, activation, summed, out_dtype)
    # Wider strips read the rows half as often, which counts once there are many.
    wide = rows > 8 and parts == 1 and outputs % 128 == 0 and out_tiles * outputs // 128 >= 2 * NUM_SMS
    strip = 128 if wide else 64
    strips = outputs // strip
    low_bit, scaled_last = None, False
    if isinstance(weights, QuantizedArray):
        # A scale for a whole row of weights can wait for the sum, unless other rows add to that.
        scaled_last = weights.group_size == inputs and weights.zeros is None and terms == 1
        low_bit = LowBitWeights(weights, not scaled_last, interpret)
    stream = Stream.plan(
        out_tiles * strips,
        parts * strip,
        rows,
        inputs,
        parts=parts,
        terms=terms,
        normed=bool(norm),
        interpret=interpret,
        low_bit=low_bit,
    )
    x = hopper.pad_rows(x, stream.rows, interpret)
    residual = None if residual is None else hopper.pad_rows(residual, stream.rows, interpret)
    scales = scales if scales is None or rows == 1 else hopper.pad_to(scales, 1, stream.rows)

    def kernel(refs: Operands, out: Ref, smem: Any, staging: Ref, residual_smem: Any) -> None:
        _, weights, groups, _, norm, bias, scales, residual = refs
        out_tile, column = jax.lax.axis_index("tile"), jax.lax.axis_index("strip") * strip
        all_rows, columns = pl.ds(0, stream.rows), pl.ds(column, strip)

        def term(tile: Any) -> Term:
            return refs.term(tile, stream.rows, column, strip, parts, summed)

        def compute(term: Any) -> None:
            # What the end needs is asked for first, so that it has arrived by then.
            if scaled_last:
                group = out_tile if groups is None else jnp.clip(groups[out_tile], 0, len(weights) - 1)
                spans = [pl.ds(part * outputs + column, strip) for part in range(parts)]
                factors = jnp.concatenate([hopper.load(weights.scales.at[group, 0, span], ROWS) for span in spans])
            added = None if bias is None else hopper.load(bias.at[columns], ROWS)
            if scales is not None:
                scale = refs.scale(out_tile)
            if residual is not None:
                pl.when(stream.peer == 0)(
                    lambda: plgpu.copy_gmem_to_smem(residual.at[all_rows, columns], *residual_smem)
                )

            def finish(y: jax.Array) -> None:
                if scaled_last:
                    y *= hopper.spread(factors.astype(y.dtype), y.shape, 0)
                if added is not None:
                    y += hopper.spread(added.astype(y.dtype), y.shape, 0)
                if activation:
                    y = ACTIVATIONS[activation](y[:strip]) * y[strip:]
                if scales is not None:
                    y *= scale if rows == 1 else hopper.spread(scale, y.shape, 1)
                if residual is not None:
                    plgpu.barrier_wait(residual_smem[1])
                    addend = plgpu.load(residual_smem[0].transpose((1, 0)), layout=TRANSPOSED)
                    y += plgpu.layout_cast(addend, plgpu.Layout.WGMMA).astype(y.dtype)
                hopper.store_transposed(y, staging, out.at[out_tile, all_rows, columns])
                plgpu.wait_smem_to_gmem(0)

            stream.run(smem, term, norm, finish)

        if summed:
            compute(term)
        else:
            own = term(out_tile)
            pl.when(own.counts)(lambda: compute(lambda _: own))

    return hopper.launch(
        kernel,
        "streaming_matmul",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct((out_tiles, x.shape[1], outputs), out_dtype),
        scratch_types=[
            stream.scratch(norm),
            hopper.tiles(stream.rows, strip, dtype=out_dtype),
            None if residual is None else (hopper.tiles(stream.rows, strip), plgpu.Barrier()),
        ],
        grid=(out_tiles, strips),
        grid_names=("tile", "strip"),
        **stream.launch_options,
    )(operands._replace(x=x, scales=scales, residual=residual))[:, :rows]
