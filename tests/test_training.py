import errno
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import HYPER, KEY, assert_identical, lane, problem, setup
from tqdm import tqdm

import proxjax as pj
from proxjax import checkpoint, training
from proxjax.journal import Journal

OPTIMISED = True
SAVED = Path(__file__).parent / "fixtures/format-1.npz"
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
    path, (header, arrays) = tmp_path / "run.npz", checkpoint.read(SAVED)
    data = bytearray(SAVED.read_bytes())
    data[data.index(arrays["state/particles"].tobytes())] ^= 1
    newer = io.BytesIO()
    np.savez(newer, header=json.dumps(header | {"format": 99}), **arrays)
    contents = {"empty": b"", "cut": data[:999], "flipped": data, "text": b"hello"}
    path.write_bytes(before := contents.get(damage, newer.getvalue()))
    with pytest.raises(pj.CheckpointError, match="upgrade" if damage == "newer" else "damaged"):
        pj.train(*setup(), HYPER, 20, checkpoint=path)
    assert path.read_bytes() == before


def test_format_1_still_opens_and_resumes(tmp_path):
    """The file is `train(*setup(), HYPER, 10)` by release 0.1.0. Never write it again."""
    state, history = pj.load(SAVED)
    with np.load(SAVED) as raw:
        assert_identical(state.particles, raw["state/particles"])
        assert_identical(history.risk, raw["history/risk"])
    assert (state.step, history.step.tolist()) == (10, list(range(1, 11)))
    resumed = pj.train(*setup(), HYPER, 20, checkpoint=shutil.copy(SAVED, tmp_path))
    assert_identical(resumed[1].risk[:10], history.risk)
    np.testing.assert_allclose(resumed[1].risk, pj.train(*setup(), HYPER, 20)[1].risk, rtol=1e-4)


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
        pj.train(*setup(), HYPER, 10, solver=pj.Solver(max_iters=2))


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
