"""Products with low-bit weights, against NumPy's float64 products with the dequantized weights."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    LowRank,
    QuantizedArray,
    Scoring,
    decode_attention,
    grouped_matmul,
    linear,
    moe,
    page_size,
    rotate_and_store,
)
from pallas_kernels.quantized import FP8, LANES, pack
from tests.kernels import test_attention
from tests.kernels.support import (
    aligned,
    assert_rows_close,
    card_only,
    exact_linear,
    gated,
    linear_extras,
    normal,
    run,
    wide,
)

# Each format's values, group size, scales' dtype and zero points' dtype.
FORMATS = {
    "fp8": (FP8, 0, "float32", None),
    "fp8-static": (FP8, 0, "bfloat16", None),
    "fp8-block": (FP8, 128, "float32", None),
    "e5m2": (jnp.float8_e5m2, 0, "float32", None),
    "int8": (8, 0, "float32", None),
    "int8-zeros": (8, 64, "float16", "int16"),
    "int4": (4, 128, "bfloat16", "int16"),
    "int4-sorted": (4, 128, "float16", "int16"),
    "int4-32": (4, 32, "float16", "int8"),
    "int4-rows": (4, 0, "float16", None),
}
STATIC_SCALE = 2.0**-6
# FP8 keeps 4 significant bits, which leaves a product of rounded inputs about 2.7% off, and a gated one 4%.
FP8_TOLERANCE = 0.08
thorough = pytest.mark.thorough


def low_bit(rng, format, *shape):
    """A random weight whose products keep their size, and its float64 values."""
    (kind, group, scale_dtype, zero_dtype), (*stack, outputs, inputs) = FORMATS[format], shape
    grid = *stack, inputs // (group or inputs), outputs
    if kind in (4, 8):
        values = rng.integers(-(1 << kind - 1), 1 << kind - 1, shape, np.int8)
    else:
        values = normal(rng, *shape, scale=60).astype(kind)
    zeros = zero_dtype and rng.integers(-(1 << kind - 1), (1 << kind - 1) + 1, grid).astype(zero_dtype)
    scales = (rng.uniform(0.5, 1.5, grid) * inputs**-0.5 / {4: 5, 8: 80}.get(kind, 60)).astype(scale_dtype)
    centred = wide(values).reshape(*stack, outputs, grid[-2], -1) - (0 if zeros is None else zeros.mT[..., None])
    lanes, static = LANES * (kind == 4), np.full((*stack, 1, 1), STATIC_SCALE) if format == "fp8-static" else None
    options = {"input_scales": static, "dtype": jnp.dtype("bfloat16"), "lanes": lanes, "fp8_inputs": kind is FP8}
    weight = QuantizedArray(pack(values, lanes), scales, zeros, **options)
    exact = (centred * wide(scales).mT[..., None]).reshape(shape)
    if format == "int4-sorted":
        weight = replace(weight, order=rng.random((*stack, 1, inputs)).argsort().astype(np.int32))
        np.put_along_axis(exact, weight.order, exact.copy(), -1)
    return weight, exact


def in_fp8(x):
    """x rounded to FP8 with `STATIC_SCALE`."""
    return wide(np.clip(wide(x) / STATIC_SCALE, -448, 448).astype(FP8)) * STATIC_SCALE


@pytest.mark.parametrize("format", ["fp8", "int8", "int4-rows"])
def test_every_value_is_widened_exactly(backend, format):
    codes = np.arange(64 * 64).reshape(64, 64) * 7 // 5 % 256
    values = {"fp8": np.where(codes % 128 == 127, 0, codes), "int8": codes, "int4-rows": codes % 16 - 8}[format]
    values = values.astype(np.uint8).view(FP8 if format == "fp8" else np.int8)
    lanes = LANES * (format == "int4-rows")
    weight = QuantizedArray(pack(values, lanes), np.ones((1, 64), np.float32), dtype=jnp.dtype("bfloat16"), lanes=lanes)
    y = run(partial(linear, backend=backend), np.eye(64, dtype=jnp.bfloat16), weight)
    np.testing.assert_array_equal(wide(y).T, wide(values))


@pytest.mark.parametrize(
    ("format", "rows", "inputs", "outputs", "activation", "extras"),
    [
        ("int4", 3, 256, 64, "silu", "norm"),
        ("fp8", 1, 192, 64, None, "norm bias residual"),
        pytest.param("int4-32", 13, 192, 64, None, "residual", marks=thorough),
        pytest.param("int8-zeros", 8, 320, 128, "gelu_pytorch_tanh", "", marks=thorough),
        pytest.param("fp8-block", 70, 256, 64, None, "norm bias residual", marks=thorough),
        pytest.param("int4-sorted", 2, 256, 64, "silu", "norm", marks=thorough),
        pytest.param("e5m2", 2, 64, 64, None, "", marks=thorough),
        pytest.param("int8", 300, 64, 64, "silu", "", marks=thorough),
        pytest.param("fp8", 1, 3584, 1024, None, "norm bias", marks=card_only),
        pytest.param("int4", 1, 3584, 4608, None, "norm bias", marks=card_only),
        pytest.param("fp8", 32, 1024, 9472, "silu", "norm", marks=card_only),
        pytest.param("fp8-block", 5, 7168, 512, "silu", "norm", marks=card_only),
        pytest.param("int8", 64, 10944, 512, None, "residual", marks=card_only),
        pytest.param("int4", 1, 18944, 512, None, "residual", marks=card_only),
        pytest.param("int4", 32, 1408, 1024, "silu", "", marks=card_only),
        pytest.param("int4", 200, 3584, 512, "silu", "norm", marks=card_only),
        pytest.param("int4-rows", 16, 960, 38400, None, "", marks=card_only),
    ],
)
def test_linear(backend, format, rows, inputs, outputs, activation, extras):
    rng = np.random.default_rng(rows)
    x, (weight, exact) = normal(rng, rows, inputs), low_bit(rng, format, outputs * (2 if activation else 1), inputs)
    given = linear_extras(rng, extras, x, exact, outputs)
    y = run(partial(linear, activation=activation, backend=backend), x, weight, **given)
    assert_rows_close(y, exact_linear(x, exact, activation, **given), 1.5e-2)


@pytest.mark.parametrize(
    ("format", "tiles", "rows", "inputs", "outputs", "activation"),
    [
        ("fp8", 4, 128, 256, 64, "silu"),
        pytest.param("fp8-static", 4, 128, 128, 128, None, marks=thorough),
        pytest.param("int4", 4, 128, 256, 64, "silu", marks=thorough),
        pytest.param("fp8", 40, 128, 512, 1408, "silu", marks=card_only),
        pytest.param("fp8", 5, 128, 14336, 256, None, marks=card_only),
        pytest.param("fp8-static", 61, 128, 384, 2048, None, marks=card_only),
        pytest.param("fp8", 9, 96, 1024, 512, "silu", marks=card_only),
        pytest.param("fp8-block", 9, 128, 1024, 512, "silu", marks=card_only),
    ],
)
def test_grouped_matmul(backend, format, tiles, rows, inputs, outputs, activation):
    rng = np.random.default_rng(tiles)
    x = normal(rng, tiles, rows, inputs, scale=2)
    weights, exact = low_bit(rng, format, 3, outputs * (2 if activation else 1), inputs)
    groups = np.array([2, -1, 0, 3, *rng.integers(-1, 4, tiles - 4)], np.int32)
    used = (groups >= 0) & (groups < 3)

    def product(*arrays):
        return grouped_matmul(*arrays, activation=activation, backend=backend)[used]

    def check(given, meant, tolerance):
        expected = gated(wide(meant[used]) @ exact[groups[used]].mT, activation)
        assert_rows_close(run(product, given, weights, groups), expected, tolerance)

    if backend.name != "hopper" or rows < 128 or format not in ("fp8", "fp8-static"):
        return check(x, x, 1.5e-2)
    if format == "fp8-static":
        return check(x, in_fp8(x), 1.5e-2)
    if outputs >= 256:  # enough for a row's errors to even out
        check(x, x, FP8_TOLERANCE)
    x[..., 0] = 448 * STATIC_SCALE
    x = (in_fp8(x) * 2.0 ** rng.integers(-3, 2, (tiles, rows, 1))).astype(x.dtype)  # rows that FP8 holds exactly
    check(x, x, 1.5e-2)


@pytest.mark.parametrize(
    ("format", "tokens", "hidden", "width"),
    [
        ("fp8", 2, 64, 64),
        pytest.param("int4", 9, 128, 128, marks=thorough),
        pytest.param("int4-sorted", 3, 256, 256, marks=thorough),
        pytest.param("fp8", 1, 1024, 3584, marks=card_only),
        pytest.param("fp8", 32, 1024, 1408, marks=card_only),
        pytest.param("int8", 100, 512, 256, marks=card_only),
    ],
)
def test_moe_with_shared_experts(backend, format, tokens, hidden, width):
    rng, hidden = np.random.default_rng(tokens), aligned(backend, hidden, 128)
    x, experts = normal(rng, tokens, hidden), rng.random((tokens, 5)).argsort(1)[:, :2]  # 4 is on another shard
    weights = rng.random((tokens, 2), np.float32)
    shapes = (4, 2 * width, hidden), (4, hidden, width), (2 * width, hidden), (hidden, width)
    (gate_up, down, *shared), exact = zip(*(low_bit(rng, format, *shape) for shape in shapes), strict=True)
    y = run(partial(moe, activation="silu", backend=backend), x, experts, weights, gate_up, down, shared=tuple(shared))
    shares = [(weights * (experts == expert)).sum(1, keepdims=True) for expert in range(4)]
    terms = zip([*shares, 1], [*exact[0], exact[2]], [*exact[1], exact[3]], strict=True)
    assert_rows_close(y, sum(share * gated(wide(x) @ up.T, "silu") @ down.T for share, up, down in terms), 2e-2)


@pytest.mark.parametrize(("rows", "format"), [(8, "int4-sorted"), pytest.param(128, "int4", marks=thorough)])
def test_gradients_pass_through_to_inputs_and_adapters(backend, rows, format):
    rng = np.random.default_rng(0)
    x, cotangent, groups = normal(rng, 2, rows, 128), normal(rng, 2, rows, 64), np.array([1, 0], np.int32)
    (weights, exact), low_rank = (
        low_bit(rng, format, 2, 64, 128),
        LowRank(normal(rng, 2, 4, 128), normal(rng, 2, 64, 4)),
    )

    def gradients(x, low_rank, weights):
        _, pull = jax.vjp(lambda x, low: grouped_matmul(x, weights, groups, low_rank=low, backend=backend), x, low_rank)
        return pull(jnp.asarray(cotangent))

    d_x, d_low_rank = run(gradients, x, low_rank, weights)
    a, b = (wide(factor)[groups] for factor in low_rank)
    assert_rows_close(d_x, wide(cotangent) @ (exact[groups] + b @ a), 2e-2)
    assert_rows_close(d_low_rank.a[groups], (wide(cotangent) @ b).mT @ wide(x), 2e-2)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_dim", "value_dim", "width", "lengths"),
    [
        (4, 2, 64, 64, 128, [70, 0, 3]),
        pytest.param(28, 4, 128, 128, 256, [*range(0, 900, 7)], marks=card_only),
        pytest.param(8, 4, 256, 256, 512, [9000, 3], marks=card_only),
        pytest.param(128, 1, 576, 512, 576, [5000, 100], marks=card_only),
    ],
)
def test_decode_attention_over_an_fp8_cache(backend, heads, kv_heads, key_dim, value_dim, width, lengths):
    rng, backend = np.random.default_rng(heads), replace(backend, strict=backend.name != "tpu")
    stop = np.cumsum(lengths, dtype=np.int32)
    first, scoring = stop - np.array(lengths, np.int32), Scoring(key_dim**-0.5, value_dim)
    q, kv = normal(rng, len(lengths), heads, key_dim), normal(rng, sum(lengths), kv_heads, width).astype(FP8)
    kv[-1, :, 0] = np.nan
    pool, pages = test_attention.scatter_over_pages(rng, kv, page_size(backend))
    attend = partial(decode_attention, scoring=scoring, page_size=page_size(backend), backend=backend)
    out = run(lambda *arrays: attend(*arrays[:4], pages=arrays[4]).astype(jnp.float32), q, pool, first, stop, pages)
    assert_rows_close(out[:-1], test_attention.reference(q, kv, first, stop, scoring)[:-1])
    assert np.isnan(out[-1]).all()  # a NaN key fails its own sequence, and no other


def test_an_fp8_cache_saturates(backend):
    rng = np.random.default_rng(0)
    qkv, slots = normal(rng, 3, 3, 64, scale=300), np.array([5, 1, 2], np.int32)
    tables = np.ones((3, 32), np.float32), np.zeros((3, 32), np.float32)
    _, pool = run(
        partial(rotate_and_store, backend=backend), qkv, *tables, None, None, np.zeros((16, 1, 128), FP8), slots
    )
    expected = np.clip(wide(qkv[:, 1:]), -448, 448).astype(FP8).reshape(3, 1, 128)
    np.testing.assert_array_equal(wide(pool[slots]), wide(expected))
