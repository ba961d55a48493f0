"""The baseline: Algorithms 1 and 2 as printed, once, for eager PyTorch and for jitted JAX.

It forms P, U, C and Γ at every step and differentiates through U, as the authors' scripts do.
Within that it is as quick as we can make it: fused softmax, `torch.cdist`, operations in place and
no subnormal numbers. `xp` is `torch` or `jax.numpy`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import proxjax as pj
from proxjax.experiments import EXPERIMENTS
from proxjax.experiments.recipes import Job, paper_job


class Settings(NamedTuple):
    beta: float
    step_size: float
    epsilon: float
    noise_scale: float
    tol: float
    max_iters: int = 300


def potential(xp: Any, theta: Any, rho: Any, x: Any, y: Any) -> Any:
    """v + Uρ. For the softmax neuron x is (features, one-hot labels); for tanh it starts with 1."""
    if isinstance(x, tuple):
        x, labels = x
        logits = (theta.reshape(-1, x.shape[1]) @ x.T).reshape(len(theta), -1, len(x))
        softmax = jax.nn.softmax if xp is jnp else xp.softmax
        P = (softmax(logits, 1) * labels.T).sum(1)
    else:
        P = theta[:, :1] * xp.tanh(theta[:, 1:] @ x.T)
    return ((P @ P.T) @ rho - 2 * (P @ y)) / len(y)


def gibbs_kernel(xp: Any, a: Any, b: Any, epsilon: float) -> Any:
    if xp is jnp:  # by a matrix product, as torch.cdist does it
        C = xp.clip((a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T, 0)
        return xp.exp(-C / (2 * epsilon))
    # Its exponential is many times slower where the result underflows.
    return xp.cdist(a, b).square_().mul_(-0.5 / epsilon).clamp_(min=-80).exp_()


def step(
    xp: Any, loop: Callable, state: tuple, slope: tuple, draws: tuple, s: Settings
) -> tuple[Any, Any]:
    """From (θ, ρ), the potential with its gradient, and a normal and a uniform draw."""
    (old, rho), (psi, gradient), (noise, z) = state, slope, draws
    new = old - s.step_size * gradient + s.noise_scale * (2 * s.step_size / s.beta) ** 0.5 * noise
    gamma, xi = gibbs_kernel(xp, new, old, s.epsilon), xp.exp(-s.beta * psi - 1)

    def iterate(now: tuple) -> tuple:
        z = (xi / (now[0] @ gamma)) ** (1 / (1 + s.beta * s.epsilon / s.step_size))
        q = rho / (gamma @ z)
        change = xp.maximum(xp.linalg.norm(q - now[0]), xp.linalg.norm(z - now[1]))
        return q, z, change, now[3] + 1

    start = iterate((rho / (gamma @ z), z, None, 0))
    q, z, *_ = loop(lambda now: (now[2] >= s.tol) & (now[3] < s.max_iters), iterate, start)
    return new, z * (q @ gamma)


def in_torch(job: Job, steps: int, tol: float = 1e-3) -> Callable[[], tuple]:
    """A function that takes these steps from the job's state, and returns (θ, ρ)."""
    import torch

    s, device = _settings(job, tol), "cuda" if jax.default_backend() == "gpu" else "cpu"
    start, x, y = jax.tree.map(lambda a: torch.tensor(np.asarray(a), device=device), _arrays(job))

    def loop(unfinished: Callable, iterate: Callable, now: tuple) -> tuple:
        while unfinished(now):
            now = iterate(now)
        return now

    def run() -> tuple:
        state = start
        torch.set_flush_denormal(True)
        for _ in range(steps):
            theta = state[0].clone().requires_grad_()
            psi = potential(torch, theta, state[1], x, y)
            slope = psi.detach(), torch.autograd.grad(psi.sum(), theta)[0]
            draws = torch.randn_like(state[0]), torch.rand_like(state[1])
            state = step(torch, loop, state, slope, draws, s)
        torch.set_flush_denormal(False)
        return tuple(part.cpu().numpy() for part in state)

    return run


def in_jax(job: Job, steps: int, tol: float = 1e-3) -> Callable[[], tuple]:
    """The same, as one `lax.scan`."""
    s = _settings(job, tol)

    @jax.jit
    def run(start: tuple, x: Any, y: Any) -> tuple:
        def one(state: tuple, keys: Any) -> tuple[tuple, None]:
            theta, rho = state
            psi, pullback = jax.vjp(lambda theta: potential(jnp, theta, rho, x, y), theta)
            draws = jax.random.normal(keys[0], theta.shape), jax.random.uniform(keys[1], rho.shape)
            slope = psi, *pullback(jnp.ones_like(psi))
            return step(jnp, jax.lax.while_loop, state, slope, draws, s), None

        with jax.default_matmul_precision("highest"):
            return jax.lax.scan(one, start, jax.random.split(jax.random.key(0), (steps, 2)))[0]

    return lambda: run(*_arrays(job))


def talk_job(name: str) -> Job:
    """One of the talk's runs, at its middle β."""
    job = paper_job(EXPERIMENTS[name].paper, EXPERIMENTS[name].split(0), 0)
    return job._replace(hyper=jax.tree.map(np.median, job.hyper))


def check(name: str, baseline: Callable[..., Any]) -> None:
    """It equals `paper_step` over three steps in float64, noise off, solver run to the end."""
    with jax.enable_x64(True):
        job = talk_job(name)
        hyper = eqx.tree_at(lambda h: h.noise_scale, job.hyper, np.float64(0))
        job = job._replace(energy=jax.tree.map(lambda a: a.astype(float), job.energy), hyper=hyper)
        ours, _ = pj.run(job.state, job.energy, hyper, 3, step_fn=pj.paper_step)
        particles, weights = baseline(job, 3, tol=1e-13)()
        np.testing.assert_allclose(particles, ours.particles, rtol=0, atol=1e-9)
        np.testing.assert_allclose(weights, ours.weights, rtol=1e-8)


def _settings(job: Job, tol: float) -> Settings:
    return Settings(*(float(getattr(job.hyper, name)) for name in Settings._fields[:4]), tol)


def _arrays(job: Job) -> tuple:
    x = job.energy.data.x
    x = x if isinstance(x, tuple) else jnp.pad(x, ((0, 0), (1, 0)), constant_values=1)
    return (job.state.particles, job.state.weights), x, job.energy.data.y
