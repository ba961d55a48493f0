"""Move the particles."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from proxjax import checks
from proxjax.hyper import Hyper, for_step
from proxjax.state import as_key
from proxjax.tracing import compiled, unfused


def euler_maruyama(
    key: PRNGKeyArray,
    particles: Float[ArrayLike, "N p"],
    gradient: Float[ArrayLike, "N p"],
    hyper: Hyper,
) -> Float[Array, "N p"]:
    """θ' = θ - h g + noise_scale · sqrt(2h/β) · randn. Weight decay is the caller's to add to g."""
    cloud = checks.cloud("particles", particles)
    return _move(cloud, checks.shaped("gradient", gradient, cloud.shape), as_key(key), hyper)


@compiled
def _move(particles: Array, gradient: Array, key: Array, hyper: Hyper) -> Array:
    hyper = for_step(hyper, particles.dtype)
    spread = hyper.noise_scale * jnp.sqrt(2 * hyper.step_size / hyper.beta)
    noise = unfused(lambda: jax.random.normal(key, particles.shape, particles.dtype))
    return particles - hyper.step_size * gradient.astype(particles.dtype) + spread * noise
