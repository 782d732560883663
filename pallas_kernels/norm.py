"""An RMS norm as an argument, for the operations that begin with one."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """Divides by the root mean square, and multiplies by `offset + weight`. weight: [features]."""

    weight: jax.Array
    eps: float = field(metadata={"static": True})
    offset: float = field(default=0.0, metadata={"static": True})

    def gain(self, weight: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """`weight` is some of this norm's, in whatever shape the caller needs."""
        return weight.astype(dtype) + self.offset

    def shrink(self, squares: jax.Array) -> jax.Array:
        """One over the root mean square, from the sum of squares."""
        return jax.lax.rsqrt(squares * (1 / self.weight.shape[0]) + self.eps)


def normed(x: jax.Array, norm: Norm | None) -> jax.Array:
    """[..., features] -> the same. None changes nothing."""
    if norm is None:
        return x
    wide = x.astype(jnp.float32)
    return (wide * norm.shrink((wide * wide).sum(-1, keepdims=True)) * norm.gain(norm.weight)).astype(x.dtype)
