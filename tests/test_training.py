import contextlib
import errno
import io
import json
import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, WARM, assert_identical, bowl, crowd, lane, problem, setup
from tqdm import tqdm

import proxjax as pj
from proxjax import deep
from proxjax.training import archive, identity
from proxjax.training import train as training
from proxjax.trajectory.journal import Journal

OPTIMISED = True
FIXTURES = Path(__file__).parent / "fixtures"
SAVED = FIXTURES / "format-1.npz"
RISKY = pj.grid(beta=20, step_size=[0.05, 1e4, 0.02], weight_decay=0.01)


def interrupt_after(monkeypatch, steps):
    add = Journal.add

    def interrupted(journal, *args):
        if journal.done >= steps:
            raise KeyboardInterrupt
        return add(journal, *args)

    monkeypatch.setattr(Journal, "add", interrupted)


def spread(state):
    return {"spread": state.particles.std()}


def test_resuming_and_extending_equal_an_unbroken_run(tmp_path, monkeypatch):
    particles, weights, x, y = problem()
    state = pj.init(KEY, particles, weights, optimizer=optax.ema(0.5))
    path = tmp_path / "new folder" / "run.npz"

    def train(steps, path):
        risk = pj.Risk(x, y, batch_size=7)
        return pj.train(state, risk, HYPER, steps, record=spread, checkpoint=path)

    with monkeypatch.context() as patch:
        interrupt_after(patch, 101)
        with pytest.raises(KeyboardInterrupt):
            train(601, path)
    assert 101 <= pj.load(path, like=state)[0].step < 601
    assert_identical(train(601, path), train(601, None))
    longer = train(2500, path)
    assert_identical(longer, train(2500, None))
    assert_identical(pj.load(path, like=state), longer)
    assert len(longer[1].risk) <= 512  # memory does not grow with the run
    with pytest.raises(pj.CheckpointError, match="`like`"):
        pj.load(path)


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "run.npz"
    pj.train(*setup(), HYPER, 10, checkpoint=path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="could not save"):
            pj.train(*setup(), HYPER, 20, checkpoint=path)
    assert list(tmp_path.iterdir()) == [path]
    assert pj.load(path)[0].step == 10
    assert_identical(pj.train(*setup(), HYPER, 20, checkpoint=path), pj.train(*setup(), HYPER, 20))


def test_a_path_may_start_at_home_or_be_a_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    pj.train(*setup(), HYPER, 5, checkpoint="~/a.npz")
    assert os.listdir() == ["home"]
    Path("link").symlink_to("home/a.npz")
    pj.train(*setup(), HYPER, 8, checkpoint="link")
    assert Path("link").is_symlink()
    assert pj.load("~/a.npz")[0].step == 8


def test_a_schedule_that_calls_python_resumes(tmp_path):
    def schedule(step):
        shape = jax.ShapeDtypeStruct((), np.float32)
        return pj.Hyper(20, jax.pure_callback(lambda k: np.float32(0.1 / (k + 1)), shape, step))

    pj.train(*setup(), schedule, 3, checkpoint=tmp_path / "run")
    resumed = pj.train(*setup(), schedule, 6, checkpoint=tmp_path / "run")
    assert_identical(resumed, pj.train(*setup(), schedule, 6))


def test_a_run_that_aimed_further_resumes_with_its_own_windows(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_after(patch, 1)
        with pytest.raises(KeyboardInterrupt):
            pj.train(*setup(), HYPER, 10**9, checkpoint=tmp_path / "run")
    total = int(pj.load(tmp_path / "run")[0].step) + 1000
    resumed = pj.train(*setup(), HYPER, total, checkpoint=tmp_path / "run")
    assert_identical(resumed, pj.train(*setup(), HYPER, total, every=2**21))


@pytest.mark.parametrize("refusals", [4, np.inf])
def test_a_reader_that_holds_the_file_does_not_end_the_run(tmp_path, monkeypatch, refusals):
    path, replace, attempts = tmp_path / "run", Path.replace, []

    def as_on_windows(partial, target):
        attempts.append(target)
        if len(attempts) <= refusals:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(partial, target)

    pj.train(*setup(), HYPER, 5, checkpoint=path)
    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    stuck = refusals == np.inf
    with pytest.warns(RuntimeWarning, match="earlier step") if stuck else contextlib.nullcontext():
        assert pj.train(*setup(), HYPER, 20, checkpoint=path)[0].step == 20
    assert pj.load(path)[0].step == (5 if stuck else 20)
    assert list(tmp_path.iterdir()) == [path]


def sine_neuron(theta, x):
    return theta[0] * jnp.sin(theta[2:] @ x + theta[1])


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("beta", lambda: {"hyper": pj.Hyper(21, 0.05, weight_decay=0.01)}),
        ("data", lambda: {"energy": setup(1)[1]}),
        ("start", lambda: {"state": setup(1)[0]}),
        ("solver", lambda: {"solver": pj.Solver(max_iters=50)}),
        ("step_fn", lambda: {"step_fn": pj.langevin_step}),
        ("neuron", lambda: {"energy": pj.Risk(*problem()[2:], sine_neuron)}),
        ("more than", lambda: {"num_steps": 5}),
        ("every", lambda: {"every": 3}),
    ],
)
def test_another_run_is_refused(tmp_path, cause, change):
    path, (state, energy) = tmp_path / "run.npz", setup()
    arguments = {"state": state, "energy": energy, "hyper": HYPER, "num_steps": 10, "every": 2}
    pj.train(**arguments, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(pj.CheckpointError, match=f"another run: .*{cause}"):
        pj.train(**arguments | change(), checkpoint=path)
    assert path.read_bytes() == before


def test_a_start_that_differs_by_rounding_alone_resumes(tmp_path):
    particles, weights, x, y = problem()
    for steps, factor in (5, 1), (10, 1 + 2e-7):
        start = pj.init(KEY, factor * particles, factor * weights)
        end, _ = pj.train(start, pj.Risk(x, y), HYPER, steps, checkpoint=tmp_path / "run")
    assert end.step == 10
    other = pj.init(jax.random.key(1), particles, weights)
    with pytest.raises(pj.CheckpointError, match="start differs"):
        pj.train(other, pj.Risk(x, y), HYPER, 20, checkpoint=tmp_path / "run")


def falling(rate, step):
    return pj.Hyper(20, 0.05 / (1 + rate * jnp.maximum(step - 5, 0)))


def test_a_schedule_that_differs_only_later_is_refused(tmp_path):
    slow, fast = (jax.tree_util.Partial(falling, rate) for rate in (0.1, 0.2))
    pj.train(*setup(), slow, 10, checkpoint=tmp_path / "run")
    assert pj.train(*setup(), slow, 12, checkpoint=tmp_path / "run")[0].step == 12
    with pytest.raises(pj.CheckpointError, match="differs"):
        pj.train(*setup(), fast, 20, checkpoint=tmp_path / "run")


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "text", "newer"])
def test_a_damaged_file_is_refused_and_kept(tmp_path, damage):
    path, (header, arrays) = tmp_path / "run.npz", archive.read(SAVED)
    data = bytearray(SAVED.read_bytes())
    data[data.index(arrays["state/particles"].tobytes())] ^= 1
    newer = io.BytesIO()
    np.savez(newer, header=json.dumps(header | {"format": 99}), **arrays)
    contents = {"empty": b"", "cut": data[:999], "flipped": data, "text": b"hello"}
    path.write_bytes(before := contents.get(damage, newer.getvalue()))
    with pytest.raises(pj.CheckpointError, match="upgrade" if damage == "newer" else "damaged"):
        pj.train(*setup(), HYPER, 20, checkpoint=path)
    assert path.read_bytes() == before


# The files of formats 1 to 4 are ten steps by releases 0.1.0 to 0.5.0. Never write them again.
def assert_holds_all_of(path, loaded):
    with np.load(path) as raw:
        saved = [raw[entry] for entry in raw if entry.startswith(("state/", "history/"))]
    leaves = jax.tree.leaves(loaded)
    assert all(any(np.array_equal(array, leaf) for leaf in leaves) for array in saved)


def first_network():
    return deep.init([eqx.nn.Linear(3, 3, key=KEY), deep.Cloud(setup()[0])], optax.adam(0.01))


@pytest.mark.parametrize("name", ["format-1.npz", "format-1-deep.npz"])
def test_format_1_opens_whole_and_says_how_to_go_on_where_the_step_has_changed(tmp_path, name):
    job = (*setup(), pj.step)
    if "deep" in name:
        job = first_network(), deep.Risk(*problem()[2:]), deep.step
    start, energy, step_fn = job
    path = shutil.copy(FIXTURES / name, tmp_path)
    state, history = pj.load(path, start if "deep" in name else None)
    assert_holds_all_of(path, (state, history))
    assert (state.step, history.step.tolist()) == (10, list(range(1, 11)))
    with pytest.raises(pj.CheckpointError, match="go on from its state.*load"):
        pj.train(start, energy, HYPER, 20, step_fn=step_fn, checkpoint=path)
    assert pj.train(state, energy, HYPER, 5, step_fn=step_fn)[0].step == 15


@pytest.mark.parametrize("name", ["paper", "langevin"])
@pytest.mark.slow
def test_format_1_resumes_where_the_step_is_unchanged(tmp_path, name):
    particles, weights, x, y = problem()
    job, options = (*setup(), HYPER), {"step_fn": pj.paper_step}
    if name == "langevin":
        start = pj.init(KEY, particles, weights, optimizer=optax.scale_by_adam())
        job = start, pj.Risk(x, y, batch_size=7), pj.grid(beta=[20, 40], step_size=0.05)
        options = {"step_fn": pj.langevin_step, "record": pj.effective_sample_size}
    path = shutil.copy(FIXTURES / f"format-1-{name}.npz", tmp_path)
    with pytest.raises(pj.CheckpointError, match="data differs"):
        pj.train(job[0], pj.Risk(x, -y), job[2], 20, checkpoint=path, **options)
    saved = pj.load(path, job[0])[1]
    resumed = pj.train(*job, 20, checkpoint=path, solver=pj.Solver(max_iters=2000), **options)
    assert_identical(resumed[1].risk[..., :10], saved.risk)
    np.testing.assert_allclose(resumed[1].risk, pj.train(*job, 20, **options)[1].risk, rtol=1e-4)


def attraction(u, v):
    return 0.3 * jnp.exp(-bowl(u - v))


@pytest.mark.parametrize("name", ["2-kinetic", "3-kinetic", "3-network"])
@pytest.mark.slow
def test_formats_2_and_3_open_whole_and_resume(tmp_path, name):
    job, options = (*setup(), HYPER), {"step_fn": pj.kinetic_step if "kinetic" in name else pj.step}
    if name == "3-kinetic":
        job = crowd()[0], pj.Potential(bowl, attraction), pj.grid(beta=2, step_size=[0.05, 0.1])
    path = shutil.copy(FIXTURES / f"format-{name}.npz", tmp_path)
    saved = pj.load(path)
    assert_holds_all_of(path, saved)
    with pytest.raises(pj.CheckpointError, match="beta differs"):
        pj.train(*job[:2], job[2].replace(beta=1.5 * job[2].beta), 20, checkpoint=path, **options)
    resumed = pj.train(*job, 20, checkpoint=path, **options)
    assert_identical(resumed[1].risk[..., :10], saved[1].risk)
    chex.assert_trees_all_close(resumed, pj.train(*job, 20, **options), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sphere", "conic"])
def test_format_4_opens_whole_and_resumes(tmp_path, name):
    job, options = (*setup(), HYPER), {"step_fn": pj.conic_step}
    if name == "sphere":
        start = crowd(dimension=3, domain=pj.Sphere())[0]
        job, options = (start, pj.Potential(lambda u: u[0]), WARM), {}
    path = shutil.copy(FIXTURES / f"format-4-{name}.npz", tmp_path)
    assert_holds_all_of(path, pj.load(path))
    resumed = pj.train(*job, 20, checkpoint=path, **options)
    np.testing.assert_allclose(resumed[1].risk, pj.train(*job, 20, **options)[1].risk, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2", "3-step", "3-birth-death"])
def test_formats_2_and_3_open_whole_and_go_on_where_the_step_has_changed(tmp_path, name):
    job, options = (*crowd(), WARM), {"record": pj.effective_sample_size} if name == "2" else {}
    if name == "3-birth-death":
        job, options = (*setup(), HYPER), {"step_fn": pj.birth_death_step}
    path = shutil.copy(FIXTURES / f"format-{name}.npz", tmp_path)
    state, history = pj.load(path)
    assert_holds_all_of(path, (state, history))
    with pytest.raises(pj.CheckpointError, match="go on from its state.*load"):
        pj.train(*job, 20, checkpoint=path, **options)
    for step_fn in options.get("step_fn", pj.step), pj.conic_step:
        assert pj.train(state, *job[1:], 5, step_fn=step_fn)[0].step == 15


@pytest.mark.slow
def test_a_solver_that_gave_up_in_format_2_goes_on(tmp_path):
    path = shutil.copy(FIXTURES / "format-2-gave-up.npz", tmp_path)
    assert pj.load(path)[0].step.tolist() == [10, 6]
    options = {"step_fn": pj.paper_step, "every": 2, "checkpoint": path}
    assert pj.train(*setup(), narrowing_in_one_lane, 12, **options)[0].step.tolist() == [12, 12]


def resampling(rate):
    def step(state, energy, hyper, solver):
        state, info = pj.langevin_step(state, energy, hyper)
        tilted = jax.nn.softmax(jnp.log(state.weights) + rate * state.particles[:, 0])
        return state.replace(weights=jnp.where(state.step % 10, state.weights, tilted)), info

    return {"step_fn": step}


def slowing(boundary):
    optimizer = optax.scale_by_schedule(optax.piecewise_constant_schedule(1.0, {boundary: 0.1}))
    return {"state": pj.init(KEY, problem()[0], optimizer=optimizer)}


def one_target(value):
    x, y = np.tile(problem()[2], (50, 1)), np.zeros(1000)
    y[500] = value
    risk = pj.Risk(x, y, batch_size=2)
    return {"energy": lambda *args: risk(*args)}


def swapped(value, convert=float):
    a, b = map(convert, (1, 2) if value == 7 else (2, 1))

    def step(state, energy, hyper, solver):
        state, info = pj.langevin_step(state, energy, hyper)
        late = jnp.tanh(a * state.particles) / b
        return state.replace(particles=jnp.where(state.step > 5, late, state.particles)), info

    return {"step_fn": step}


def swapped_arrays(value):
    return swapped(value, lambda number: np.full((1, 5), number, np.float32))


def under_jit(value):
    table = np.where(np.arange(1000) == 500, value, 0).astype(np.float32)
    return {"record": jax.jit(lambda state: jnp.asarray(table)[state.step])}


@pytest.mark.parametrize("upgraded", [False, True])
@pytest.mark.parametrize(
    "variant", [resampling, slowing, one_target, swapped, swapped_arrays, under_jit]
)
@pytest.mark.slow
def test_a_change_that_shows_late_is_refused(tmp_path, monkeypatch, variant, upgraded):
    def train(value, steps):
        arguments = dict(zip(["state", "energy"], setup(), strict=True)) | variant(value)
        return pj.train(**arguments, hyper=HYPER, num_steps=steps, checkpoint=tmp_path / "run")

    train(7, 20)
    if upgraded:
        monkeypatch.setattr(identity, "_source_digest", lambda: "a later release")
    with pytest.raises(pj.CheckpointError, match="another run"):
        train(8, 30)
    assert train(7, 30)[0].step == 30


def test_only_code_counts_as_another_release(tmp_path, monkeypatch):
    source = tmp_path / "training/identity.py"
    source.parent.mkdir()
    monkeypatch.setattr(identity, "__file__", source)
    digests = []
    for text in "x = 1", '"""β."""\n\nx = 1  # why\n', "x = 2":
        source.write_text(text, encoding="utf-8")
        digests.append(identity._source_digest.__wrapped__())
    assert digests[0] == digests[1] != digests[2]


def test_a_change_of_operation_that_shows_late_is_refused(tmp_path):
    def late(function):
        return lambda step: pj.Hyper(20, jnp.where(step > 50, function(0.05 + 0 * step), 0.05))

    pj.train(*setup(), late(jnp.sin), 10, checkpoint=tmp_path / "run")
    with pytest.raises(pj.CheckpointError, match="schedule"):
        pj.train(*setup(), late(jnp.tan), 20, checkpoint=tmp_path / "run")


@pytest.mark.parametrize(
    "optimizer", [optax.scale_by_adam(mu_dtype=jnp.bfloat16), optax.add_noise(0.1, 0.5, KEY)]
)
@pytest.mark.slow
def test_bfloat16_and_keys_save_and_resume(tmp_path, optimizer):
    job = pj.init(KEY, problem()[0], optimizer=optimizer), setup()[1], HYPER
    pj.train(*job, 5, checkpoint=tmp_path / "run")
    assert_identical(pj.train(*job, 12, checkpoint=tmp_path / "run"), whole := pj.train(*job, 12))
    assert_identical(pj.load(tmp_path / "run", job[0]), whole)


def test_a_second_writer_is_refused(tmp_path, monkeypatch):
    writing, refused, write = threading.Event(), threading.Event(), archive.write

    def slow_write(*args):
        writing.set()
        refused.wait(60)
        write(*args)

    monkeypatch.setattr(archive, "write", slow_write)
    options = {"checkpoint": tmp_path / "run"}
    first = threading.Thread(target=pj.train, args=(*setup(), HYPER, 10), kwargs=options)
    first.start()
    writing.wait(60)
    with pytest.raises(pj.CheckpointError, match="in use"):
        pj.train(*setup(), HYPER, 10, **options)
    refused.set()
    first.join()
    assert pj.train(*setup(), HYPER, 11, **options)[0].step == 11


def narrowing(step):
    return pj.Hyper(20, 0.05, jnp.where(step >= 6, 2e-3, 1.0), noise_scale=5)


def narrowing_in_one_lane(step):
    epsilon = jnp.where(step >= 6, jnp.array([1.0, 2e-3]), 1.0)
    return pj.Hyper(20, 0.05, epsilon, noise_scale=5)


@pytest.mark.parametrize("hyper", [narrowing, narrowing_in_one_lane])
@pytest.mark.slow
def test_raising_max_iters_lets_the_run_go_on(tmp_path, hyper):
    def train(limit, path):
        options = {"step_fn": pj.paper_step, "solver": pj.Solver(max_iters=limit), "every": 4}
        return pj.train(*setup(), hyper, 14, checkpoint=path, **options)

    fails = pytest.raises(pj.TrainingError, match="step 6; .*max_iters")
    with fails if hyper is narrowing else pytest.warns(RuntimeWarning, match="lane 1: .*step 6"):
        train(5, tmp_path / "run")
    resumed, whole = train(1000, tmp_path / "run"), train(1000, None)
    chex.assert_trees_all_close(resumed, whole, atol=1e-5)
    if hyper is narrowing:  # lanes take their branches together, which changes the rounding
        assert_identical(resumed, whole)


@pytest.mark.slow
def test_advice_fits_the_case():
    state, flow = crowd()
    for message, energy, hyper in [
        ("lower step_size$", pj.Potential(lambda u: bowl(u) ** 2), pj.Hyper(1, 50)),
        ("not finite at the starting cloud", pj.Potential(lambda u: jnp.log(u[0])), WARM),
        ("^step_size must be positive.* at step 3", flow, lambda k: pj.Hyper(1, 0.5 - k / 5)),
    ]:
        with pytest.raises(pj.TrainingError, match=message):
            pj.train(state, energy, hyper, 20)


def test_divergence_stops_at_the_last_good_state(tmp_path):
    for _ in range(2):  # the second time, from the file
        with pytest.raises(pj.TrainingError, match=r"diverged at step \d+.*step_size") as caught:
            pj.train(*setup(), lane(RISKY, 1), 1000, every=50, checkpoint=tmp_path / "run")
    good = int(caught.value.state.step)
    assert f"step {good}:" in str(caught.value)
    assert_identical(caught.value.state, pj.train(*setup(), lane(RISKY, 1), good)[0])
    assert not pj.step(caught.value.state, setup()[1], lane(RISKY, 1))[1].converged


def test_a_failed_solve_gives_its_remedy():
    with pytest.raises(pj.TrainingError, match="2 iterations at step 0; raise epsilon"):
        pj.train(*setup(), HYPER, 10, step_fn=pj.paper_step, solver=pj.Solver(max_iters=2))


def test_the_other_lanes_finish(tmp_path):
    def train(steps, path):
        with pytest.warns(RuntimeWarning, match="^lane 1: the run diverged at step"):
            return pj.train(*setup(), RISKY, steps, every=8, checkpoint=path)

    states, history = train(40, None)
    assert history.converged.all(axis=1).tolist() == [True, False, True]
    assert states.step[0] == states.step[2] == 40 > states.step[1]
    assert np.isfinite(states.particles).all()
    single = pj.train(*setup(), lane(RISKY, 2), 40)[0]
    np.testing.assert_allclose(states.particles[2], single.particles, atol=1e-5)
    train(21, tmp_path / "run")
    assert_identical(train(40, tmp_path / "run"), (states, history))


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    pj.train(*setup(), HYPER, 20)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(training, "tqdm", lambda **kw: tqdm(**kw, mininterval=0, ncols=100))
    pj.train(*setup(), HYPER, 20)
    assert re.search(r"/20 \[[\d:]+<[\d:]+, +[\d.]+step/s, risk=", capsys.readouterr().err)
