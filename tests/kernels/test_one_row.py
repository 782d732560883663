"""Hopper's kernel for a single row, in each of its layouts, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Backend, grouped_matmul, linear, moe
from tests.kernels.support import (
    ON_CARD,
    assert_rows_close,
    card_only,
    exact_linear,
    gated,
    linear_extras,
    needs_mosaic,
    normal,
    normed,
    random_norm,
    run,
    wide,
)
from tests.kernels.test_quantized import low_bit

pytestmark = [needs_mosaic, pytest.mark.usefixtures("no_races")]
HOPPER = Backend("hopper", jax.default_backend(), interpret=not ON_CARD)


def weight_in(format, rng, *shape):
    if format != "bfloat16":
        return low_bit(rng, format, *shape)
    weight = normal(rng, *shape, scale=shape[-1] ** -0.5)
    return weight, wide(weight)


def launches(operation, *arguments, **keywords):
    """How often the card's program calls this kernel. Lowering checks the layouts, which the interpreter ignores."""
    traced = jax.jit(partial(operation, backend=Backend("hopper", "gpu"))).trace(*arguments, **keywords)
    return traced.lower(lowering_platforms=("cuda",)).as_text().count("row_matmul_mosaic_gpu")


def check_linear(format, inputs, outputs, activation, extras, served=True):
    rng = np.random.default_rng(inputs)
    x, (weight, exact) = normal(rng, 1, inputs), weight_in(format, rng, outputs * (2 if activation else 1), inputs)
    given = linear_extras(rng, extras, x, exact, outputs)
    operation = partial(linear, activation=activation, out_dtype=jnp.bfloat16 if extras else jnp.float32)
    assert launches(operation, x, weight, **given) == served
    y = run(partial(operation, backend=HOPPER), x, weight, **given)
    # With no extras, nothing is rounded to bfloat16.
    assert_rows_close(y, exact_linear(x, exact, activation, **given), 1e-2 if extras else 1e-5)


@pytest.mark.parametrize(
    ("format", "inputs", "outputs", "activation", "extras"),
    [
        ("bfloat16", 384, 64, None, "norm bias residual"),
        ("int4", 640, 64, "silu", "norm"),
        ("fp8-block", 640, 64, None, ""),
        ("bfloat16", 1408, 64, "gelu_pytorch_tanh", "norm"),
        ("fp8", 896, 64, "silu", "norm"),
        ("int8", 5632, 64, None, ""),
        ("int4", 3584, 64, None, ""),
        ("int4-rows", 1024, 64, None, "bias residual"),
        ("int4-sorted", 2560, 64, None, "norm"),
        pytest.param("bfloat16", 896, 151936, None, "", marks=card_only),
        pytest.param("bfloat16", 36992, 128, None, "", marks=card_only),
        pytest.param("fp8", 3584, 4736, "silu", "norm", marks=card_only),
        pytest.param("fp8-block", 7168, 512, "silu", "norm", marks=card_only),
        pytest.param("fp8-static", 18944, 512, None, "", marks=card_only),
        pytest.param("int4", 3584, 4736, "silu", "norm", marks=card_only),
        pytest.param("int4", 18944, 512, None, "", marks=card_only),
    ],
)
def test_linear(format, inputs, outputs, activation, extras):
    check_linear(format, inputs, outputs, activation, extras)


@pytest.mark.parametrize(("format", "inputs"), [("int4-32", 512), ("int8-zeros", 512), ("int4", 256), ("fp8", 576)])
def test_other_weights_are_streamed(format, inputs):
    check_linear(format, inputs, 64, None, "norm", served=False)


@pytest.mark.parametrize(
    ("format", "hidden", "width"),
    [
        ("bfloat16", 256, 256),
        pytest.param("bfloat16", 2048, 1408, marks=card_only),
        pytest.param("fp8", 1024, 7168, marks=card_only),
        pytest.param("fp8-block", 2048, 768, marks=card_only),
        pytest.param("int4", 2048, 1408, marks=card_only),
    ],
)
def test_moe_leaves_out_other_shards_experts(format, hidden, width):
    rng = np.random.default_rng(width)
    x, norm, residual = normal(rng, 1, hidden), random_norm(rng, hidden), normal(rng, 1, hidden, scale=0.1)
    experts, shares = np.array([[2, -1, 0, 3]], np.int32), rng.random((1, 4), np.float32)
    shapes = (3, 2 * width, hidden), (3, hidden, width), (4 * width, hidden), (hidden, 2 * width)
    (gate_up, down, *shared), exact = zip(*(weight_in(format, rng, *shape) for shape in shapes), strict=True)
    operation, operands = partial(moe, activation="silu"), (x, experts, shares, gate_up, down)
    given = {"shared": tuple(shared), "norm": norm, "residual": residual}
    assert launches(operation, *operands, **given) >= 2
    terms = [(shares[0, 0], exact[0][2], exact[1][2]), (shares[0, 2], exact[0][0], exact[1][0]), (1, *exact[2:])]
    expected = sum(share * gated(normed(x, norm) @ up.T, "silu") @ down.T for share, up, down in terms)
    assert_rows_close(run(partial(operation, backend=HOPPER), *operands, **given), wide(residual) + expected)


@card_only
def test_an_expert_past_2_to_the_32_values_is_found():
    rng, last = np.random.default_rng(0), 4200
    x, (weight, exact) = normal(rng, 1, 1, 1024), weight_in("bfloat16", rng, 1024, 1024)
    stack = jax.jit(lambda weight: jnp.zeros((last + 1, 1024, 1024), weight.dtype).at[last].set(weight))(weight)
    assert_rows_close(run(partial(grouped_matmul, backend=HOPPER), x, stack, np.int32([last])), wide(x) @ exact.T)


@pytest.mark.parametrize("seed", range(12))
def test_any_width_counts_each_input_once(seed):
    rng = np.random.default_rng(seed)
    format = ("bfloat16", "fp8", "fp8-block", "int8", "int4", "int4-rows")[seed % 6]
    check_linear(format, 128 * int(rng.integers(4, 48)), 64, None, "")
