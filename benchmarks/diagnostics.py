"""How far the diagnostics can be trusted: python -m benchmarks.diagnostics [entropy] [gap]

Entropies are compared with each sample's own mean log-density, since that is what the energy's term
cancels in a free energy. A network's Gibbs law is normalised by importance sampling.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import optimize, special, stats
from sklearn.mixture import GaussianMixture

import proxjax as pj
from benchmarks.measure import machine, print_table

SIZE, ROWS, DRAWS = 1000, 40, 400_000
DIMENSIONS = [1, 2, 4, 8, 20, 50]
Sample = tuple[np.ndarray, np.ndarray]  # points, and the law's log-density at each


def modes(rng: Any, p: int, gaps: list, widths: list, masses: list) -> Sample:
    """Round Gaussians, each at this distance from the origin in a random direction."""
    centres = rng.normal(size=(len(gaps), p))
    centres *= (np.array(gaps) / np.linalg.norm(centres, axis=1))[:, None]
    chosen = rng.choice(len(gaps), SIZE, p=masses)
    x = centres[chosen] + np.array(widths)[chosen, None] * rng.normal(size=(SIZE, p))
    logs = [stats.norm.logpdf(x, c, w).sum(axis=1) for c, w in zip(centres, widths, strict=True)]
    return x, special.logsumexp(logs, axis=0, b=np.array(masses)[:, None])


def product(rng: Any, p: int, law: Any) -> Sample:
    x = law.rvs(size=(SIZE, p), random_state=rng)
    return x, law.logpdf(x).sum(axis=1)


def thin(rng: Any, p: int) -> Sample:
    x, logs = product(rng, p, stats.norm)
    x[:, 0] /= 1000
    return x @ np.linalg.qr(rng.normal(size=(p, p)))[0], logs + np.log(1000)


def turned(rng: Any, p: int, law: Any) -> Sample:
    x, logs = product(rng, p, law)
    return x @ np.linalg.qr(rng.normal(size=(p, p)))[0], logs


def bent(rng: Any, p: int) -> Sample:
    x, logs = product(rng, p, stats.norm)
    x[:, 1:2] += x[:, :1] ** 2
    return x, logs


def student(rng: Any, p: int) -> Sample:
    law = stats.multivariate_t(np.zeros(p), df=3, seed=rng)
    x = law.rvs(SIZE).reshape(SIZE, p)
    return x, law.logpdf(x)


LAWS: dict[str, Callable[[Any, int], Sample]] = {
    "a Gaussian, a thousand times thinner one way": thin,
    "a uniform cube": functools.partial(product, law=stats.uniform),
    "Cauchy's, in each coordinate": functools.partial(product, law=stats.cauchy),
    "a Gaussian bent into a parabola": bent,
    "two modes, 50 widths apart": lambda *a: modes(*a, [0, 50], [1, 1], [0.8, 0.2]),
    "two modes, of widths 1 and 0.1": lambda *a: modes(*a, [0, 8], [1, 0.1], [0.5, 0.5]),
    "three modes": lambda *a: modes(*a, [0, 10, 20], [1, 1, 1], [0.3, 0.3, 0.4]),
    "Student's, of 3 degrees": student,
}
OBLIQUE = {
    "the cube, turned at random": functools.partial(turned, law=stats.uniform),
    "Cauchy's, turned at random": functools.partial(turned, law=stats.cauchy),
}


@jax.jit
def entropy(state: pj.State) -> jax.Array:
    return -pj.free_energy(state, pj.Potential(lambda u: 0.0), pj.Hyper(1, 1))


def entropy_error(x: np.ndarray, logs: np.ndarray) -> float:
    return float(entropy(pj.init(jax.random.key(0), x)) + logs.mean())


class Network(NamedTuple):
    """A trained cloud of the default neuron, and a weighted sample of its optimum."""

    state: pj.State
    risk: pj.Risk
    hyper: pj.Hyper
    points: np.ndarray
    log_proposal: np.ndarray
    features: np.ndarray

    def gibbs(self, prediction: np.ndarray) -> np.ndarray:
        """The log-density, at the points, of the Gibbs law that goes with this prediction."""
        slope = 2 * (prediction - np.asarray(self.risk.data.y)) / ROWS
        penalty = self.hyper.weight_decay * np.sum(self.points**2, axis=1) / 2
        return self.normalised(-self.hyper.beta * (self.features @ slope + penalty))

    def normalised(self, logs: np.ndarray) -> np.ndarray:
        return logs - special.logsumexp(logs - self.log_proposal) + np.log(DRAWS)

    def masses(self, logs: np.ndarray) -> np.ndarray:
        return special.softmax(logs - self.log_proposal)

    def optimum(self) -> np.ndarray:
        """Its log-density, from the prediction that minimises the convex dual."""
        y, beta = np.asarray(self.risk.data.y, float), self.hyper.beta
        base = self.gibbs(y) - self.log_proposal

        def dual(miss: np.ndarray) -> tuple[float, np.ndarray]:
            logs = base - 2 * beta / ROWS * (self.features @ miss)
            value = ROWS / (2 * beta) * special.logsumexp(logs) + miss @ (y + miss / 2)
            return value, y + miss - special.softmax(logs) @ self.features

        logs = self.gibbs(y + optimize.minimize(dual, 0 * y, jac=True, tol=1e-8).x)
        assert np.sum(self.masses(logs) ** 2) < 1e-3, "too few draws count"
        return logs

    def free_energy(self, logs: np.ndarray) -> float:
        law, penalty = self.masses(logs), np.sum(self.points**2, axis=1) / 2
        risk = np.mean((law @ self.features - np.asarray(self.risk.data.y)) ** 2)
        return risk + law @ (self.hyper.weight_decay * penalty + logs / self.hyper.beta)

    def draw(self, rng: Any, logs: np.ndarray, size: int) -> Sample:
        chosen = rng.choice(DRAWS, size, replace=False, p=self.masses(logs))
        return self.points[chosen], logs[chosen]


def network(features: int, beta: float, decay: float, seed: int = 0) -> Network:
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, features))
    risk = pj.Risk(x, np.tanh(x[:, 0] - x[:, -1] / 2) + 0.3 * np.sin(2 * x[:, 0]))
    hyper = pj.Hyper(beta, 0.02, weight_decay=decay)
    start = pj.init(jax.random.key(seed), rng.normal(size=(SIZE, features + 2)) / 2)
    state, _ = pj.run(start, risk, hyper, round(400 / decay), every=10**6)
    cloud = np.asarray(state.particles, float)
    fitted = GaussianMixture(12, random_state=seed).fit(np.r_[cloud, -cloud])
    fitted.covariances_ *= 2  # wider than the cloud, so that the weights are bounded
    fitted.precisions_cholesky_ /= np.sqrt(2)
    points = fitted.sample(DRAWS)[0]
    outputs = points[:, :1] * np.tanh(points[:, 2:] @ x.T + points[:, 1:2])
    return Network(state, risk, hyper, points, fitted.score_samples(points), outputs)


def entropy_rows() -> Iterator[list[Any]]:
    def mean(law: Callable[[Any], Sample]) -> str:
        return f"{np.mean([entropy_error(*law(np.random.default_rng(s))) for s in range(4)]):+.2f}"

    for name, law in (LAWS | OBLIQUE).items():
        yield [name, *(mean(lambda rng, p=p, law=law: law(rng, p)) for p in DIMENSIONS)]
    for beta, decay in (300, 0.1), (3000, 0.01):
        nets = {p: network(p - 2, beta, decay) for p in (4, 8)}
        draws = {p: functools.partial(n.draw, logs=n.optimum(), size=SIZE) for p, n in nets.items()}
        cells = (mean(draws[p]) if p in draws else "" for p in DIMENSIONS)
        yield [f"a network's optimum, at β {beta} and decay {decay}", *cells]


def gap_trials(net: Network, rng: Any, repeats: int) -> Iterator[tuple[float, float, Any]]:
    """For draws from laws near the optimum and far: their distance from it, their exact gap, and
    the estimate, or None if it refused."""
    best = net.optimum()
    tilt = net.points[:, -1] / np.sqrt(net.masses(best) @ net.points[:, -1] ** 2)
    laws = [best, 1.5 * best, 0.7 * best, best + 0.5 * tilt, best - 1e3 * (net.points[:, 0] < 0)]
    for logs, size, _ in itertools.product(map(net.normalised, laws), [150, 1000], range(repeats)):
        law = net.masses(logs)
        exact = law @ (logs - net.gibbs(law @ net.features)) / net.hyper.beta
        state = pj.init(jax.random.key(rng.integers(2**31)), net.draw(rng, logs, size)[0])
        yield net.free_energy(logs) - net.free_energy(best), exact, estimate(net, state)


def estimate(net: Network, state: pj.State) -> pj.DualityGap | None:
    try:
        return pj.duality_gap(state, net.risk, net.hyper)
    except ValueError:
        return None


def gap_rows() -> Iterator[list[Any]]:
    for features, (beta, decay) in itertools.product([1, 2], [(30, 0.1), (300, 0.1), (1000, 0.02)]):
        net = network(features, beta, decay)
        trials = list(gap_trials(net, np.random.default_rng(0), repeats=8))
        given = [trial for trial in trials if trial[2]]
        false = sum(gap.value + gap.error < distance for distance, _, gap in given)
        high = sum(gap.value - gap.error > exact for _, exact, gap in given)
        trained = estimate(net, net.state)
        own = f"{beta * trained.value:.2f} ± {beta * trained.error:.2f}" if trained else "refused"
        yield [features + 2, beta, decay, f"{len(given)} of {len(trials)}", false, high, own]


PARTS = {
    "entropy": (["law", *(f"p = {p}" for p in DIMENSIONS)], entropy_rows),
    "gap": (
        ["p", "β", "decay", "answered", "false bounds", "too high", "the trained cloud, nats"],
        gap_rows,
    ),
}

if __name__ == "__main__":
    print(machine())
    for part in sys.argv[1:] or PARTS:
        print_table(PARTS[part][0], PARTS[part][1]())
