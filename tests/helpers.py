"""Small problems, and an oracle that shares no code with the library."""

import contextlib

import jax
import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import proxjax as pj
from proxjax._internal.hosts import to_host

KEY = jax.random.key(0)
HYPER = pj.Hyper(beta=20, step_size=0.05, weight_decay=0.01)
WARM = pj.Hyper(beta=2, step_size=0.05)


def problem(seed=0, particles=12, rows=20, features=3, dtype=np.float32):
    """Particles, weights, x and y. Most tests use the default shapes, and so share compilations."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, features))
    cloud = 0.3 * rng.normal(size=(particles, features + 2))
    weights = rng.uniform(0.5, 1.5, particles)
    arrays = cloud, weights / weights.sum(), x, np.tanh(x.sum(axis=1))
    return [array.astype(dtype) for array in arrays]


def setup(seed=0, **sizes):
    particles, weights, x, y = problem(seed, **sizes)
    return pj.init(jax.random.key(seed), particles, weights), pj.Risk(x, y)


def bowl(theta):
    return theta @ theta / 2


def normal(size, dimension=1, seed=0):
    return np.random.default_rng(seed).normal(size=(size, dimension))


def crowd(size=60, dimension=1, **options):
    """A flow whose cloud is dense under WARM, so that `step` moves its weights."""
    return pj.init(KEY, 0.5 * normal(size, dimension), **options), pj.Potential(bowl)


def moments(state):
    """The weighted mean and variance of each coordinate."""
    weights = state.weights / state.weights.sum()
    mean = weights @ state.particles
    return mean, weights @ (state.particles - mean[None]) ** 2


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each compilation."""
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def oracle(weights, old, new, potential, beta, h, epsilon):
    """The proximal update by the plain log-domain iteration, in float64."""
    weights, old, new, potential = (np.asarray(a, float) for a in (weights, old, new, potential))
    log_kernel = -cdist(old, new, "sqeuclidean") / (2 * epsilon)
    alpha = 1 / (1 + beta * epsilon / h)
    with np.errstate(divide="ignore"):
        log_weights = np.log(weights)
    log_z = np.zeros(len(weights))
    for _ in range(int(35 / -np.log(alpha)) + 2):
        log_q = log_weights - logsumexp(log_kernel + log_z, axis=1)
        log_received = logsumexp(log_kernel + log_q[:, None], axis=0)
        result = np.exp(log_z + log_received)
        log_z = alpha * (-beta * (potential - potential.min()) - log_received)
    return result


def l1(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).sum()


def lane(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for left, right in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_array_equal(to_host(left), to_host(right), strict=True)
