"""The laws that every sampling step and every diagnostic obeys, in every space.

A new step joins by a line in SAMPLERS, a diagnostic by one in READINGS, and an energy by one in
INTERACTIONS.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, bowl, normal
from scipy import special

import proxjax as pj

OPTIMISED = True
SIZE, SEEDS, STEPS, DRAWS = 200, 12, 200, 300_000


def diffusive(unit):
    return pj.Hyper(1, 0.01 * unit**2)


def inertial(unit):
    return pj.Hyper(1, 0.1 * unit, friction=1 / unit)


SAMPLERS = {
    "step": (pj.step, diffusive),
    "langevin": (pj.langevin_step, diffusive),
    "kinetic": (pj.kinetic_step, inertial),
    "metropolis": (pj.metropolis_step, diffusive),
    "birth_death": (pj.birth_death_step, diffusive),
}
# Each is a number of nats, from the state, its energy, and points where the law has mass.
READINGS = {
    "free_energy": lambda state, energy, _: pj.free_energy(state, energy, pj.Hyper(1, 1)),
    "density": lambda state, _, points: jnp.log(pj.density(state, points)).mean(),
}
# Each is made from a unit of length and the number of coordinates.
INTERACTIONS = {
    "pairs": lambda unit, _: pj.Radial(lambda r: jnp.exp(-r / unit)),
    "lattice": lambda unit, _: pj.Radial(lambda r: jnp.exp(-((r / unit) ** 2) / 2), lattice=64),
    "functional": lambda unit, _: pj.Functional(lambda x, w: w @ gaussians(x / unit) @ w / 2),
    "internal": lambda unit, p: pj.Internal(lambda d: d * (unit**p * d) ** 2, unit / 2),
}


def gaussians(points):
    return jnp.exp(-jnp.sum((points[:, None] - points[None]) ** 2, axis=2))


def three_modes(u):
    widths, masses = np.array([0.5, 1.5, 0.6]), np.array([0.2, 0.3, 0.5])
    logs = np.log(masses / widths) - ((u[0] - np.array([-5, 0, 5])) / widths) ** 2 / 2
    return -jax.nn.logsumexp(logs)


def thin_and_round(u):
    thin = -((u[0] - u[1] + 3) ** 2) - (u[0] + u[1]) ** 2 / 16
    return -jnp.logaddexp(thin, -2 * bowl(u - np.array([2, -2])))


def heavy_tails(u):
    return 6 * jnp.log1p(u @ u / 6)


def against_a_wall(u):
    return 2 * u[0] - (1 + u[0]) * jnp.cos(u[1] - 3)


def two_caps(u):
    return -jnp.logaddexp(5 * u[0], 2 - 3 * u[0] + u[2])


def tied_to_a_circle(u):
    return (u[0] - 2 * u[2]) ** 2 - u[1] - u[2] / 2


def two_species(u):
    return (u[0] - 2 * u[1]) ** 2 * (1 - 0.8 * u[1]) + 2 * u[1]


class Space(NamedTuple):
    """A law, and a wider one to draw from: uniform within bounds, or else Student's."""

    V: Any
    columns: int
    bounds: tuple | None = None
    sphere: tuple = ()
    mobility: list | None = None


SPACES = {
    "line": Space(three_modes, 1),
    "plane": Space(thin_and_round, 2),
    "six dimensions": Space(heavy_tails, 6),
    "cylinder": Space(against_a_wall, 2, ([0, -np.pi], [2, np.pi], [False, True])),
    "sphere": Space(two_caps, 3, sphere=(0, 1, 2)),
    "a neuron": Space(tied_to_a_circle, 3, sphere=(1, 2), mobility=[2, 0.5, 0.5]),
    "species": Space(two_species, 2, mobility=[2, 0]),
}


class Change(NamedTuple):
    """What must not change a law. The sphere has neither units nor an origin."""

    unit: float = 1
    origin: float = 0
    constant: float = 0
    ordered: bool = False
    weights: str = "equal"
    far: bool = False


LAWS = {
    "stationarity": Change(),
    "unequal weights": Change(weights="random"),
    "small units": Change(unit=0.01),
    "large units": Change(unit=100),
    "origin": Change(origin=30, constant=100),
    "order": Change(ordered=True),
    "weightless particles": Change(weights="half"),
    "one far particle": Change(far=True),
}


def observe(points):
    """Moments, a tail and a mode's mass."""
    x, y = points[:, 0], points[:, -1]
    return jnp.stack([x, jnp.tanh(y / 2) ** 2, jnp.cos(y), x > 0.5, jnp.abs(x) > 2.5], axis=1)


@functools.cache
def exact(name):
    """Points and their masses under the law, by importance sampling."""
    space, rng = SPACES[name], np.random.default_rng(0)
    points, log_proposal = rng.normal(size=(DRAWS, space.columns)), 0
    curved = np.isin(range(space.columns), space.sphere)
    labels = np.equal(space.mobility or np.ones(space.columns), 0)
    if space.bounds:
        points = rng.uniform(*space.bounds[:2], points.shape)
    else:
        free = ~curved & ~labels
        points[:, curved] /= np.linalg.norm(points[:, curved], axis=1, keepdims=True)
        points[:, labels] = points[:, labels] > 0
        points[:, free] *= np.sqrt(6 / rng.chisquare(3, (DRAWS, 1)))
        log_proposal = -(3 + free.sum()) / 2 * np.log1p(np.sum(points[:, free] ** 2, axis=1) / 6)
    return points, special.softmax(-np.float64(jax.vmap(space.V)(points)) - log_proposal)


def case(name, change, seed, size=SIZE):
    """A state drawn from the law under this change, and its (unit, origin, constant)."""
    space, (points, masses), rng = SPACES[name], exact(name), np.random.default_rng(seed)
    x, weights = points[rng.choice(DRAWS, size, p=masses)], np.ones(size)
    still = np.equal(space.mobility or np.ones(space.columns), 0)
    free = ~(still | np.isin(range(space.columns), space.sphere) | bool(space.bounds))
    if change.weights == "random":
        weights = rng.exponential(size=size) ** 0.5
    if change.weights == "half":  # and from another law, so that it would show if they counted
        weights[::2], x[::2, free] = 0, x[::2, free] / 3 + 40
    if change.ordered:
        x = x[np.argsort(x[:, 0])]
    if change.far:
        x[0, free] = 1e3
    unit, origin = (1, 0) if space.sphere else change[:2]
    domain = pj.Sphere(space.sphere) if space.sphere else None
    if space.bounds:
        low, high, periodic = map(np.array, space.bounds)
        domain = pj.Box(unit * low + origin, unit * high + origin, periodic)
    state = pj.init(
        jax.random.key(seed), unit * x + origin, weights, domain=domain, mobility=space.mobility
    )
    return state, np.float32([unit, origin, change.constant])


def energy_in(name, frame):
    return pj.Potential(lambda u: SPACES[name].V((u - frame[1]) / frame[0]) + frame[2])


def stacked(cases):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *cases)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sampler_keeps_its_law(sampler, name):
    step_fn, hyper = SAMPLERS[sampler]

    @jax.jit
    @jax.vmap
    def late_means(state, frame):
        def record(state):
            points = (state.particles - frame[1]) / frame[0]
            return state.weights @ observe(points.clip(-10, 10))

        job = state, energy_in(name, frame), hyper(frame[0]), STEPS
        _, history = pj.run(*job, step_fn=step_fn, every=10, record=record)
        return history.record[5:].mean(axis=0), history.converged.all()

    points, masses = exact(name)
    values = np.float64(observe(points.clip(-10, 10)))
    mean, spread = masses @ values, np.sqrt(masses @ (values - masses @ values) ** 2)
    for law, change in LAWS.items():
        found, converged = late_means(*stacked([case(name, change, s) for s in range(SEEDS)]))
        assert converged.all(), law
        # The mean over seeds, within four standard errors and the bias of the time step.
        slack = 4 * found.std(axis=0, ddof=1) / np.sqrt(SEEDS) + 0.03 * spread + 1e-6
        np.testing.assert_array_less(np.abs(found.mean(axis=0) - mean), slack, err_msg=law)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reading", "name"),
    [(r, name) for r in READINGS for name in SPACES if (r, name) != ("density", "species")],
)
def test_a_diagnostic_reads_the_same_law(reading, name):
    points, masses = exact(name)
    points = points[np.random.default_rng(1).choice(DRAWS, 200, p=masses)]
    points = points[np.linalg.norm(points, axis=1) < 3.5]  # a kernel estimate has no tails

    @jax.jit
    def read(state, frame):
        value = READINGS[reading](state, energy_in(name, frame), frame[0] * points + frame[1])
        constant = frame[2] if reading == "free_energy" else 0
        return value + (points.shape[1] - (name == "species")) * jnp.log(frame[0]) - constant

    def mean(change):
        return np.mean([read(*case(name, change, seed, 1000)) for seed in range(3)])

    plain = mean(Change())
    for law, change in LAWS.items():
        if change.far and reading == "free_energy":  # less the far particle's own energy
            change = change._replace(constant=0)
            far = [read(*case(name, change, seed, 1000)) for seed in range(3)]
            own = [SPACES[name].V(case(name, change, s, 1000)[0].particles[0]) for s in range(3)]
            found = np.mean(far) - np.mean(own) / 1000
        else:
            found = mean(change)
        same_sample = change.weights == "equal" and not (change.far or change.ordered)
        assert found == pytest.approx(plain, abs=0.005 if same_sample else 0.15), law


@pytest.mark.slow
@pytest.mark.parametrize("columns", [2, 30])
@pytest.mark.parametrize("reading", READINGS)
def test_far_walls_change_no_reading(reading, columns):
    turn = np.linalg.qr(normal(columns, columns, seed=1))[0]
    x = normal(600, columns) * np.r_[1e-3, np.ones(columns - 1)] @ turn
    read = jax.jit(lambda state: READINGS[reading](state, pj.Potential(bowl), x[:50] / 2))
    free, *bounded = (
        float(read(pj.init(KEY, x, domain=domain)))
        for domain in (None, pj.Box(-50, 50), pj.Periodic(-50, 50))
    )
    assert bounded == pytest.approx([free, free], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_far_walls_change_no_step(x64, sampler):
    step_fn, hyper = SAMPLERS[sampler]
    job = pj.Potential(three_modes), hyper(2), 20
    free, walled = (
        pj.run(pj.init(KEY, normal(SIZE), domain=domain), *job, step_fn=step_fn)[0]
        for domain in (None, pj.Box(-100, 100))
    )
    np.testing.assert_allclose(walled.particles, free.particles, atol=1e-9)
    np.testing.assert_allclose(walled.weights, free.weights, atol=1e-9)


ALL_STEPS = {name: step_fn for name, (step_fn, _) in SAMPLERS.items()} | {"conic": pj.conic_step}


@pytest.mark.parametrize("step_fn", [*ALL_STEPS.values(), pj.paper_step], ids=[*ALL_STEPS, "paper"])
def test_a_mass_that_was_changed_by_hand_is_kept(step_fn):
    start = pj.init(KEY, normal(60) / 2)
    for grown in (
        start.replace(weights=3 * start.weights),
        eqx.tree_at(lambda state: state.weights, start, 3 * start.weights),
    ):
        state, info = step_fn(grown, pj.Potential(bowl), pj.Hyper(2, 0.05))
        assert info.converged
        assert state.weights.sum() == pytest.approx(3)
    assert start.replace(weights=3 * start.weights).mass == pytest.approx(3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_STEPS)
def test_each_species_keeps_its_mass_and_its_law(name):
    first = np.arange(SIZE) < SIZE // 2
    centres = np.where(first, -0.5, 0.5)[:, None]

    def species(particles, weights, key):
        potential = jnp.sum((particles - centres) ** 2, axis=1) / 2
        return weights @ potential, potential, particles - centres

    def record(state):
        return (first * state.weights) @ state.particles[:, 0] / 0.8

    start = pj.init(KEY, normal(SIZE) + centres, np.where(first, 0.8, 0.2))
    job = start, species + pj.Potential(lambda u: 0.0), pj.Hyper(1, 0.1), 1000
    state, history = pj.run(*job, step_fn=ALL_STEPS[name], record=record)
    assert history.converged.all()
    assert state.weights[first].sum() == pytest.approx(0.8, rel=1e-5)
    assert history.record.mean() == pytest.approx(-0.5, abs=0.06)


@pytest.mark.parametrize("beta", [100, np.inf])
@pytest.mark.parametrize("name", ["step", "langevin", "kinetic"])
@pytest.mark.slow
def test_a_drift_under_the_last_digit_is_not_lost(name, beta):
    start, slope = pj.init(KEY, np.full((500, 1), 300.0)), pj.Potential(lambda u: u[0])
    job = start, slope, pj.Hyper(beta, 1e-5), 20_000
    state, _ = pj.run(*job, step_fn=ALL_STEPS[name], every=20_000)
    expected = -0.2 - (np.expm1(-0.2) if name == "kinetic" else 0)
    shift = np.average(np.float64(state.particles[:, 0]) - 300, weights=state.weights)
    assert shift == pytest.approx(expected, rel=0.06 if beta == 100 else 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["line", "plane", "cylinder"])
@pytest.mark.parametrize("interaction", INTERACTIONS)
def test_an_interaction_has_the_same_forces(interaction, name):
    @jax.jit
    def forces(state, frame):
        energy = INTERACTIONS[interaction](frame[0], SPACES[name].columns)
        value, _, gradient = pj.variation(state, energy, pj.Hyper(1, 1))
        return value, frame[0] * gradient

    def assert_same(state, frame, rows, law):
        value, gradient = forces(state, frame)
        assert value == pytest.approx(float(plain[0]), rel=1e-3), law
        expected = plain[1][rows]  # up to the error of a lattice, which may be laid elsewhere
        assert np.linalg.norm(gradient[rows] - expected) < 0.01 * np.linalg.norm(expected), law

    start, frame = case(name, Change(weights="half"), 0)
    plain, counted = forces(start, frame), np.asarray(start.weights > 0)
    for law in "small units", "large units", "origin":
        assert_same(*case(name, LAWS[law]._replace(weights="half"), 0), counted, law)
    among = start.replace(particles=start.particles[np.arange(SIZE) | 1])
    assert_same(among, frame, counted, "weightless particles")
    backwards = start.replace(particles=start.particles[::-1], weights=start.weights[::-1])
    plain = plain[0], plain[1][::-1]
    assert_same(backwards, frame, counted[::-1], "order")
