from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Backend, Norm
from pallas_kernels.backend import HOPPER_MIN_JAX, hopper_obstacle, tpu_obstacle

ON_HOPPER = hopper_obstacle(jax.devices()[0]) is None
ON_TPU = tpu_obstacle(jax.devices()[0]) is None
ON_CARD = ON_HOPPER or ON_TPU
TPU = Backend("tpu", jax.default_backend(), interpret=not ON_TPU)
needs_mosaic = pytest.mark.skipif(
    jax.__version_info__ < HOPPER_MIN_JAX or ON_TPU, reason="the Hopper kernels need a newer jax, and a GPU or CPU"
)
needs_tpu_or_cpu = pytest.mark.skipif(jax.default_backend() == "gpu", reason="the TPU kernels need a TPU or CPU")
card_only = pytest.mark.skipif(not ON_CARD, reason="too large for the interpreter")


def aligned(backend, size, unit):
    """`size`, rounded up to a multiple of `unit` for the TPU kernels, which take no other."""
    return size + -size % unit if backend.name == "tpu" else size


def normal(rng, *shape, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)


def wide(array):
    return np.asarray(array).astype(np.float64)


def run(function, *arguments, **keywords):
    """The function's result. On the card it must repeat bit for bit, after NaNs have overwritten freed memory."""
    arguments, keywords = jax.device_put((arguments, keywords))
    function = partial(jax.jit(function), *arguments, **keywords)
    result = jax.device_get(function())
    for _ in range(3 if ON_CARD else 0):
        jax.block_until_ready([jax.device_put(np.full(1 << bits, -1, np.int32)) for bits in range(8, 23, 2)])
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(function()), result)
    return result


def assert_rows_close(actual, expected, tolerance=1e-2):
    """Each row is within a few bfloat16 roundings (2 ** -9 each) of the reference, so no bad row hides in a mean."""
    assert actual.shape == expected.shape
    error = np.linalg.norm(wide(actual) - expected, axis=-1)
    np.testing.assert_array_less(error, tolerance * np.linalg.norm(expected, axis=-1) + 1e-30)


def gated(y, activation):
    if activation is None:
        return y
    gate, up = np.split(y, 2, axis=-1)
    if activation == "silu":
        return gate / (1 + np.exp(-gate)) * up
    return gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up


def random_norm(rng, features):
    return Norm(normal(rng, features, scale=0.5), eps=0.01, offset=1.0)


def normed(x, norm):
    x = wide(x)
    return (
        x
        if norm is None
        else x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * (norm.offset + wide(norm.weight))
    )


def linear_extras(rng, names, x, weight, outputs):
    """Those of `linear`'s norm, bias and residual that are named."""
    norm = random_norm(rng, x.shape[1])
    extras = {"norm": norm, "bias": normal(rng, len(weight)), "residual": normal(rng, len(x), outputs)}
    return {name: extras[name] for name in names.split()}


def exact_linear(x, weight, activation, norm=None, bias=0, residual=0):
    return gated(normed(x, norm) @ wide(weight).T + wide(bias), activation) + wide(residual)
