"""What an accelerator would be given. Each branch, and each loop of unknown length, is a wait."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import HYPER, KEY, bowl, setup

import proxjax as pj


def flow(size, dimension):
    return pj.init(KEY, np.zeros((size, dimension))), pj.Potential(bowl)


def lowered(driver, job, hyper, step_fn, platform="cuda", steps=1000):
    leaves, structure = jax.tree.flatten((*job, hyper))

    @jax.jit
    def program(*leaves):
        result = driver(*structure.unflatten(leaves), steps, step_fn=step_fn, every=10)
        return jax.tree.leaves(result)

    return program.trace(*leaves).lower(lowering_platforms=(platform,))


def waits(program):
    """The branches on data, and the loops that do not count to a constant."""
    branches, loops = [], []

    def is_constant(value):
        owner = value.owner
        name = getattr(owner, "name", None)
        if name in ("stablehlo.case", "stablehlo.clamp", "stablehlo.convert"):
            return all(map(is_constant, owner.operands))
        return name == "stablehlo.constant"

    def has_one_answer(case):
        """jax 0.11 numbers the only branch that suits the platform by a table of equal entries."""
        tables = [list(region.blocks[0]) for region in case.regions]
        constant = all(len(ops) == 2 and ops[0].name == "stablehlo.constant" for ops in tables)
        return constant and len({str(ops[0].attributes["value"]) for ops in tables}) == 1

    def visit(operation):
        is_branch = operation.name == "stablehlo.case" and len(operation.regions) > 1
        is_branch = is_branch and not has_one_answer(operation)
        if is_branch and not is_constant(operation.operands[0]):
            branches.append(operation)
        if operation.name == "stablehlo.while":
            test = [op.operation for op in operation.regions[0].blocks[0]]
            names = [op.name.removeprefix("stablehlo.") for op in test]
            if names[-2:] != ["compare", "return"] or not is_constant(test[-2].operands[1]):
                loops.append(operation)
        for region in operation.regions:
            for block in region.blocks:
                for inner in block:
                    visit(inner.operation)

    visit(program.compiler_ir().operation)
    return len(branches), len(loops)


@pytest.mark.parametrize(
    ("step_fn", "job", "expected"),
    [
        (pj.langevin_step, setup, (0, 0)),
        (pj.kinetic_step, setup, (0, 0)),
        (pj.birth_death_step, setup, (0, 0)),
        (pj.metropolis_step, setup, (0, 0)),
        (pj.conic_step, setup, (0, 0)),
        (pj.step, setup, (0, 0)),
        (pj.step, lambda: flow(500, 2), (0, 0)),
        (pj.step, lambda: flow(4000, 2), (0, 0)),
        (pj.step, lambda: flow(50_000, 2), (1, 0)),
        (pj.paper_step, setup, (1, 2)),
    ],
)
def test_waits_for_the_host(step_fn, job, expected):
    assert waits(lowered(pj.run, job(), HYPER, step_fn)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("energy", "dimension"),
    [
        (pj.Radial(jnp.log), 2),
        (pj.Radial(jnp.log), 20),
        (pj.Radial(jnp.log, lattice=64), 2),
        (pj.Radial(jnp.log, batch_size=8), 20),
        (pj.Potential(bowl, jnp.dot), 20),
        (pj.Potential(bowl, jnp.dot, batch_size=8), 20),
        (pj.Internal(jnp.square, 0.1), 2),
    ],
)
def test_no_interaction_waits_for_the_host(energy, dimension):
    job = flow(20_000, dimension)[0], energy
    assert waits(lowered(pj.run, job, HYPER, pj.langevin_step)) == (0, 0)


def test_a_remainder_adds_no_wait():
    assert waits(lowered(pj.run, setup(), HYPER, pj.langevin_step, steps=1003)) == (0, 0)


def test_a_cpu_keeps_its_branches():
    assert min(waits(lowered(pj.run, flow(500, 2), HYPER, pj.step, "cpu"))) > 0


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("step_fn", [pj.step, pj.paper_step])
def test_a_sweep_lowers_at_full_precision(platform, step_fn):
    grid = pj.grid(beta=[20, 1e6], step_size=0.02)
    text = lowered(pj.sweep, setup(features=1), grid, step_fn, platform).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert "callback" not in text
    assert products
    assert all("HIGHEST, HIGHEST" in product for product in products)


@pytest.mark.parametrize("step_fn", [pj.step, pj.paper_step])
@pytest.mark.slow
def test_an_accelerators_program_gives_the_same_results(monkeypatch, step_fn):
    """Its loops and selects, and `train`'s pieces of fixed length, run here on the CPU."""
    job = (*setup(particles=60, features=1), pj.Hyper(1, 0.1), 23)
    expected = pj.run(*job, step_fn=step_fn, every=5)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *, cpu, default: default())
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    try:
        for driver in pj.run, pj.train:
            result = driver(*job, step_fn=step_fn, every=5)
            for ours, theirs in zip(*map(jax.tree.leaves, (result, expected)), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
    finally:
        jax.clear_caches()
