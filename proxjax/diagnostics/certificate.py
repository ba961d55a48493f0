"""How far a network's free energy is from the global optimum.

For a convex loss, let G ∝ exp(-βψ) be the Gibbs law of the cloud's own potential. Then
0 ≤ F_β(ρ) - min F_β ≤ KL(ρ | G)/β: the duality gap of Nitanda, Wu and Suzuki (2022).

With S(μ) = β∫ψ dμ - entropy(μ), that divergence is S(ρ) - S(G). Both are estimated in the same
way, the latter on samples of G, so the entropy's bias cancels as the cloud nears the optimum.

The cloud is a sample of ρ, so its potential has a sampling error, which β magnifies in G. That only
loosens the bound. The reported range therefore reaches down to what the gap may be without it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from proxjax._internal import blocks, checks
from proxjax._internal.jit import afresh
from proxjax._internal.program import is_eager
from proxjax._internal.xla import select, squared_norms
from proxjax.diagnostics.entropy import clumping, estimates
from proxjax.diagnostics.free_energy import effective_sample_size, require_one_cloud
from proxjax.diagnostics.moments import sample
from proxjax.domains import Domain
from proxjax.energies.risk import Risk
from proxjax.hyper import Hyper, for_step
from proxjax.mobility import has_frozen
from proxjax.networks.mixture import first_variation, linearise, mix
from proxjax.networks.predict import on_rows
from proxjax.randomness import normal, step_key
from proxjax.state import State

MAX_COLUMNS, LEAST_PARTICLES, MAX_SAMPLED = 4, 100, 4096
REPLICAS, TEMPERATURES, SETTLING = 6, 80, 20  # samples of G; and moves for each, in two stages
DEVIATIONS = 3  # in the error bar
LEAST_VARIATION = 0.7  # of a score, times √N, since six samples may agree by chance
RESAMPLINGS = 100  # of the cloud, to see how far its sampling error can move G
CLUMPING_BY_CHANCE = 4  # over that of the samples, times √N; it is over two standard errors
HARMLESS_CLUMPING = 0.12  # a fifth of the least that a thin sheet gives
UNSEEN_SHARE, EDGE_NATS = 0.5, 1.5  # what neighbours may miss: of the divergence; over N^(1/p)
MAX_DOUBT = 0.5  # nats of bias in the entropy, or of scatter in the sampler
MAX_MISSED = 5  # nats by which a particle's potential may undercut every sample's


class DualityGap(NamedTuple):
    """The gap lies within `error` of `value`. Both are in the units of the risk."""

    value: float
    error: float


def duality_gap(state: State, energy: Risk, hyper: Hyper) -> DualityGap:
    """A bound on how far the cloud's free energy is above the least that any network has.

    It needs a convex loss, a positive weight decay, at most 4 parameters a neuron and at least 100
    particles' worth of weight. It raises ValueError where its own checks show that the estimate
    cannot be trusted, which is usual far from the optimum at a large β. Not for use in `jit`.
    """
    require_one_cloud(state)
    if not isinstance(energy, Risk) or not state.domain.is_free or not is_eager():
        raise ValueError("duality_gap takes a Risk and a cloud with no domain, outside jit")
    if has_frozen(state):
        raise ValueError("state must have no coordinate of mobility 0, for the duality gap")
    hyper = for_step(hyper, state.particles.dtype)
    checks.positive("beta", hyper.beta)
    checks.positive("weight_decay", hyper.weight_decay)
    state = _without_copies(state)
    columns, worth = state.particles.shape[1], float(effective_sample_size(state))
    if columns > MAX_COLUMNS or worth < LEAST_PARTICLES - 0.5:
        raise ValueError(
            f"particles must have at most {MAX_COLUMNS} columns and an effective sample size of "
            f"{LEAST_PARTICLES} or more, not counting copies, for a reliable gap; "
            f"got {columns} and {worth:.0f}"
        )
    convex, own, samples, noise = jax.device_get(_estimate(state, energy, hyper))
    if not convex:
        raise ValueError("loss must be convex in the prediction, for the duality gap")
    bias, scatter = np.mean(samples.score + samples.log_mass), np.std(samples.log_mass, ddof=1)
    if not (max(abs(bias), scatter) < MAX_DOUBT and own.lowest > samples.lowest.min() - MAX_MISSED):
        raise ValueError(
            f"the gap cannot be estimated here: the Gibbs law is too rough to sample, or has no "
            f"finite mass (bias {bias:.2g} and scatter {scatter:.2g} nats); train for longer, add "
            "particles, lower beta or raise weight_decay"
        )
    divergence, sampled = own.score - samples.score.mean(), min(worth, MAX_SAMPLED)
    allowed = max(CLUMPING_BY_CHANCE / math.sqrt(sampled), HARMLESS_CLUMPING)
    if own.clumping - samples.clumping.mean() > allowed:
        raise ValueError(
            "the gap cannot be estimated here: the cloud holds near copies, or lies on a sheet "
            "that is thinner than its particles' spacing, so its entropy is unknown; train on"
        )
    variation = max(np.std(samples.score, ddof=1), LEAST_VARIATION / math.sqrt(sampled))
    variance = variation**2 * (1 + 1 / REPLICAS) + own.variance
    # Away from G the two biases no longer cancel.
    error = DEVIATIONS * math.sqrt(variance) + abs(bias) * min(abs(divergence), 1)
    least = max(math.sqrt(max(divergence, 0)) - math.sqrt(noise.divergence.max()), 0) ** 2
    # Neighbours see only part of a departure from G, and blur any edge over their own spacing.
    unseen = UNSEEN_SHARE * max(divergence, 0) + EDGE_NATS * sampled ** (-1 / columns)
    low, high = min(least, divergence) - error, divergence + error + noise.risk.mean() + unseen
    unit = float(state.mass / hyper.beta)
    return DualityGap(unit * float(low + high) / 2, unit * float(high - low) / 2)


def _without_copies(state: State) -> State:
    """Equal particles are one draw from the law, so the first of them takes their weight."""
    particles, weights = jax.device_get((state.particles, state.weights))
    _, first, group = np.unique(particles, return_index=True, return_inverse=True, axis=0)
    merged = np.bincount(first[group.ravel()], weights, len(weights))
    return state.replace(weights=jnp.asarray(merged, weights.dtype))


class _Score(NamedTuple):
    """S for one cloud, and its least βψ and its clumping; for a sample of G also log ∫exp(-βψ)."""

    score: Any
    lowest: Any
    clumping: Any
    log_mass: Any = None
    variance: Any = None  # from the spread of βψ that the entropy does not cancel


class _Noise(NamedTuple):
    """In nats, how far a resampling of the cloud moved G, and the risk beyond first order."""

    divergence: Any
    risk: Any


@afresh
def _estimate(state: State, risk: Risk, hyper: Hyper) -> tuple[Array, _Score, _Score, _Noise]:
    data, dtype = risk.data, state.particles.dtype
    x, y = checks.cast((data.x, data.y), dtype)
    given = jnp.ones(len(y)) if data.sample_weight is None else data.sample_weight

    def network(weights: Array) -> Array:
        return on_rows(lambda rows: mix(risk.neuron, state.particles, weights, rows), x, dtype)

    prediction = network(state.weights)
    slope = jax.grad(lambda f: data.risk(f, y, given.astype(dtype) / len(y)))
    residual, precision = slope(prediction), hyper.beta * hyper.weight_decay

    def tilt(points: Array, residual: Array = residual) -> tuple[Array, Array]:
        """βψ without the penalty, and its gradient."""

        def block(rows: tuple[Any, Array], kept: Array) -> tuple[Array, Array]:
            own = jnp.einsum("j,j...->j...", kept, hyper.beta * rows[1])
            return first_variation(linearise(risk.neuron, points, rows[0]), own)

        return blocks.sum_rows(
            block, (x, residual), jnp.ones(len(y), dtype), residual[0].size * len(points)
        )

    def scored(points: Array, weights: Array) -> tuple[_Score, Array]:
        energy = tilt(points)[0] + precision * squared_norms(points) / 2
        spread = weights @ (energy - weights @ energy) ** 2
        score = weights @ energy - estimates(points, weights, Domain())[0]
        lowest = jnp.where(weights > 0, energy, jnp.inf).min()
        return _Score(score, lowest, clumping(points, weights)), spread

    kept, weights = sample(state.weights / state.mass, MAX_SAMPLED)
    particles, keys = state.particles[kept], jax.random.split(step_key(state, "gap"), REPLICAS + 2)
    points, log_mass = lax.map(lambda key: _anneal(key, tilt, precision, particles), keys[2:])
    # With the cloud's weights, so that the entropy errs alike on all.
    clouds = jnp.concatenate([particles[None], points])
    (scores, lowest, clumps, *_), spreads = lax.map(lambda cloud: scored(cloud, weights), clouds)
    # At G the entropy's sampling error cancels that of βψ. Elsewhere a part is left.
    left = jnp.abs(spreads[0] - spreads[1:].mean()) + 2 * jnp.abs(scores[0] - scores[1:].mean())
    own = _Score(scores[0], lowest[0], clumps[0], variance=left * jnp.sum(weights**2))

    def resampled(key: PRNGKeyArray) -> _Noise:
        draws = state.weights * normal(key, state.weights)
        change = network(draws - state.weights * draws.sum() / state.mass)
        pull = slope(prediction + change) - residual
        shift = tilt(particles, pull)[0]
        shift -= weights @ shift
        # The second sees only where the particles are; the first holds if the shift is Gaussian.
        moved = jnp.maximum(weights @ shift**2 / 2, jax.nn.logsumexp(-shift, b=weights))
        return _Noise(moved, hyper.beta / state.mass * jnp.sum(pull * change) / 2)

    noise = lax.map(resampled, jax.random.split(keys[1], RESAMPLINGS))
    samples = _Score(scores[1:], lowest[1:], clumps[1:], log_mass)
    return _is_convex(keys[0], slope, prediction), own, samples, noise


def _is_convex(key: PRNGKeyArray, slope: Callable[[Array], Array], prediction: Array) -> Array:
    """Whether every row's slope rises along chords of many lengths."""

    def rises(length: Array) -> Array:
        a, b = prediction + length * normal(key, jnp.stack([prediction] * 2))
        change, scale = (slope(a) - slope(b)) * (a - b), jnp.abs(slope(a) * (a - b))
        rows = (change + 1e-4 * scale).reshape(len(a), -1).sum(axis=1)
        return ~jnp.any(rows < 0)

    return lax.map(rises, jnp.array([0.1, 1, 10], prediction.dtype)).all()


def _anneal(
    key: PRNGKeyArray, tilt: Callable[..., Any], precision: Array, like: Float[Array, "N p"]
) -> tuple[Float[Array, "N p"], Array]:
    """A sample of G and log ∫exp(-βψ), by sequential Monte Carlo from the penalty's Gaussian."""
    size, columns = like.shape
    ladder = np.r_[np.linspace(0, 1, TEMPERATURES + 1) ** 2, np.ones(SETTLING)].astype(like.dtype)

    def rung(carry: tuple, inputs: tuple) -> tuple[tuple, Array]:
        (cloud, stride), (before, now, key) = carry, inputs
        pick_key, noise_key, accept_key = jax.random.split(key, 3)
        log_weights = (before - now) * cloud[1]
        places = (jnp.arange(size) + jax.random.uniform(pick_key, (), like.dtype)) / size
        parents = jnp.searchsorted(jnp.cumsum(jax.nn.softmax(log_weights)), places).clip(
            0, size - 1
        )
        cloud = jax.tree.map(lambda a: a[parents], cloud)

        def terms(cloud: tuple) -> tuple[Array, Array]:
            """The tempered energy, and the mean of a Langevin proposal."""
            points, value, gradient = cloud
            energy = now * value + precision * squared_norms(points) / 2
            return energy, points - stride * (now * gradient + precision * points)

        (energy, mean), noise = terms(cloud), normal(noise_key, like)
        points = mean + jnp.sqrt(2 * stride) * noise
        proposal = (points, *tilt(points))
        new_energy, back = terms(proposal)
        log_ratio = energy - new_energy + squared_norms(noise) / 2
        log_ratio -= squared_norms(cloud[0] - back) / (4 * stride)
        accept = jnp.log(jax.random.uniform(accept_key, (size,), like.dtype)) < log_ratio
        stride *= jnp.exp(accept.mean(dtype=like.dtype) - 0.6)
        growth = jax.nn.logsumexp(log_weights) - math.log(size)
        return (select(accept, proposal, cloud), stride), growth

    start_key, key = jax.random.split(key)
    points = normal(start_key, like) / jnp.sqrt(precision)
    inputs = ladder[:-1], ladder[1:], jax.random.split(key, len(ladder) - 1)
    (cloud, _), growth = lax.scan(rung, ((points, *tilt(points)), 0.5 / precision), inputs)
    return cloud[0], growth.sum() + columns / 2 * jnp.log(2 * math.pi / precision)
