from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import absorb_keys, expand_values, grouped_matmul, linear, moe
from pallas_kernels.tiles import _sort
from tests.kernels.support import (
    aligned,
    assert_rows_close,
    card_only,
    exact_linear,
    gated,
    linear_extras,
    normal,
    normed,
    random_norm,
    run,
    wide,
)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "activation", "extras", "out_dtype"),
    [
        (1, 192, 128, None, "norm bias", jnp.bfloat16),
        (13, 704, 64, "gelu_pytorch_tanh", "norm", jnp.bfloat16),
        (8, 1280, 64, None, "residual", jnp.bfloat16),
        (3, 64, 128, None, "", jnp.float32),
        (128, 128, 128, "silu", "norm", jnp.bfloat16),
        (70, 24, 40, "silu", "norm bias residual", jnp.bfloat16),
        pytest.param(1, 10944, 2048, None, "residual", jnp.bfloat16, marks=card_only),
        pytest.param(64, 3584, 512, None, "norm bias residual", jnp.bfloat16, marks=card_only),
        pytest.param(32, 896, 38400, None, "", jnp.float32, marks=card_only),
        pytest.param(256, 128, 18944, "silu", "", jnp.bfloat16, marks=card_only),
        pytest.param(256, 128, 10240, "silu", "", jnp.bfloat16, marks=card_only),
        pytest.param(1280, 896, 4864, "silu", "", jnp.bfloat16, marks=card_only),
    ],
)
def test_linear(backend, rows, inputs, outputs, activation, extras, out_dtype):
    rng = np.random.default_rng(rows)
    x, weight = (
        normal(rng, rows, inputs, scale=2),
        normal(rng, outputs * (2 if activation else 1), inputs, scale=inputs**-0.5),
    )
    given = linear_extras(rng, extras, x, weight, outputs)
    y = run(partial(linear, activation=activation, out_dtype=out_dtype, backend=backend), x, weight, **given)
    assert y.dtype == out_dtype
    assert_rows_close(y, exact_linear(x, weight, activation, **given))


@pytest.mark.parametrize(
    ("tiles", "rows", "inputs", "outputs", "activation"),
    [
        (4, 8, 128, 64, "silu"),
        (5, 128, 320, 256, "silu"),
        (9, 128, 64, 192, None),
        pytest.param(100, 64, 1408, 512, None, marks=card_only),
        pytest.param(61, 128, 512, 1408, "silu", marks=card_only),
        pytest.param(61, 128, 704, 2048, None, marks=card_only),
    ],
)
def test_grouped_matmul_skips_tiles_with_no_group(backend, tiles, rows, inputs, outputs, activation):
    rng = np.random.default_rng(tiles)
    x = normal(rng, tiles, rows, inputs)
    weights = normal(rng, 3, outputs * (2 if activation else 1), inputs, scale=inputs**-0.5)
    groups = np.array([2, -1, 0, 3, *rng.integers(-1, 4, tiles - 4)], np.int32)
    used = (groups >= 0) & (groups < 3)
    y = run(lambda *arrays: grouped_matmul(*arrays, activation=activation, backend=backend)[used], x, weights, groups)
    assert_rows_close(y, gated(wide(x[used]) @ wide(weights)[groups[used]].mT, activation))


def uniform(rng, tokens, num_experts, top_k):
    return rng.random((tokens, num_experts)).argsort(1)[:, :top_k]


def all_on_the_same(rng, tokens, num_experts, top_k):
    return np.tile(uniform(rng, 1, num_experts, top_k), (tokens, 1))


def some_on_other_shards(rng, tokens, num_experts, top_k):
    return uniform(rng, tokens, num_experts + 4, top_k) - 2


@pytest.mark.parametrize(
    ("tokens", "num_experts", "top_k", "choose"),
    [
        (1, 4, 3, some_on_other_shards),
        (3, 8, 2, all_on_the_same),
        (9, 4, 2, some_on_other_shards),
        (70, 4, 1, all_on_the_same),
        (150, 3, 2, some_on_other_shards),
        pytest.param(1, 64, 6, uniform, marks=card_only),
        pytest.param(64, 8, 2, uniform, marks=card_only),
        pytest.param(31, 64, 6, uniform, marks=card_only),
        pytest.param(256, 8, 2, uniform, marks=card_only),
        pytest.param(256, 64, 6, uniform, marks=card_only),
        pytest.param(3000, 64, 6, uniform, marks=card_only),
        pytest.param(3000, 64, 6, all_on_the_same, marks=card_only),
    ],
)
def test_moe_serves_every_choice(backend, tokens, num_experts, top_k, choose):
    rng, hidden = np.random.default_rng(tokens), aligned(backend, 64, 128)
    x, weights = normal(rng, tokens, hidden), rng.random((tokens, top_k), np.float32)
    gate_up, down = (normal(rng, num_experts, *shape, scale=1 / 8) for shape in ((128, hidden), (hidden, 64)))
    experts = choose(rng, tokens, num_experts, top_k).astype(np.int32)
    norm, residual = random_norm(rng, hidden), normal(rng, tokens, hidden, scale=0.1)
    shared = (normal(rng, 256, hidden, scale=1 / 8), normal(rng, hidden, 128, scale=1 / 8)) if tokens % 2 else None
    unrouted = gated(normed(x, norm) @ wide(shared[0]).T, "silu") @ wide(shared[1]).T if shared else 0
    expected = (
        wide(residual)
        + unrouted
        + sum(
            (gated(normed(x, norm) @ wide(gate_up[e]).T, "silu") @ wide(down[e]).T)
            * (weights * (experts == e)).sum(1, keepdims=True)
            for e in range(num_experts)
        )
    )
    y = run(
        partial(moe, activation="silu", backend=backend),
        x,
        experts,
        weights,
        gate_up,
        down,
        shared=shared,
        norm=norm,
        residual=residual,
    )
    assert_rows_close(y, expected, tolerance=2e-2)  # two products in a row, each rounded


@pytest.mark.parametrize("tokens", [1, 70])
def test_absorbed_projections(backend, tokens):
    rng = np.random.default_rng(tokens)
    q, latent, up = normal(rng, tokens, 2, 192), normal(rng, tokens, 2, 128), normal(rng, 2, 192, 128, scale=0.1)
    absorbed = np.einsum("thn,hnr->thr", wide(q[..., 64:]), wide(up[:, :128]))
    expanded = np.einsum("thr,hvr->thv", wide(latent), wide(up[:, 128:]))
    assert_rows_close(
        run(partial(absorb_keys, nope_dim=128, backend=backend), q, up), np.dstack([wide(q[..., :64]), absorbed])
    )
    assert_rows_close(run(partial(expand_values, nope_dim=128, backend=backend), latent, up), expanded)


@pytest.mark.parametrize("seed", range(6))
def test_sorting_gives_each_choice_a_row_and_wastes_under_a_tile_an_expert(seed):
    rng = np.random.default_rng(seed)
    choose, tile_rows = (uniform, all_on_the_same, some_on_other_shards)[seed % 3], (1, 8)[seed % 2]
    experts = choose(rng, 40, 16, 3)
    tile_experts, row_tokens, rows = map(np.asarray, _sort(jnp.asarray(experts), 16, tile_rows))
    here = (experts >= 0) & (experts < 16)
    np.testing.assert_array_equal(rows >= 0, here)
    np.testing.assert_array_equal(tile_experts[rows[here] // tile_rows], experts[here])
    np.testing.assert_array_equal(row_tokens[rows[here]], np.nonzero(here)[0])
    assert (tile_experts < 16).sum() == np.ceil(np.bincount(experts[here]) / tile_rows).sum()
