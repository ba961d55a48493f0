import dataclasses
import functools
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from helpers import assert_identical
from scipy.io import savemat
from sklearn.datasets import load_breast_cancer

import proxjax as pj
from proxjax.experiments import EXPERIMENTS, DataError, Plan, cache, cli, datasets, run_experiment
from proxjax.tabular import tuning

OPTIMISED = True


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PROXJAX_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def made_up(rows, features):
    x = np.random.default_rng(0).uniform(1, 2, (rows, features))
    return np.column_stack([np.arange(rows), x[:, 0] > x[:, 1], x])


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a made-up banana.mat on loopback, and gives its path."""
    served = tmp_path / "served/folder/banana.mat"
    served.parent.mkdir(parents=True)
    savemat(served, {"banana": made_up(40, 2)})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served.parents[1])
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        checksum = hashlib.sha256(served.read_bytes()).hexdigest()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets, "SOURCE", f"http://127.0.0.1:{host.server_port}/")
        monkeypatch.setitem(datasets.FILES, "banana.mat", ("folder", checksum))
        yield served
        host.shutdown()


def test_data_downloads_once_and_heals(server, folder):
    (folder / "banana.mat").write_text("corrupt", encoding="utf-8")
    x, y = datasets.banana()
    np.testing.assert_array_equal(np.column_stack([y, x]), made_up(40, 2)[:, 1:])
    server.unlink()
    assert_identical(datasets.banana(), (x, y))


def test_a_failed_download_says_which_file_goes_where(server, folder):
    server.write_text("corrupt", encoding="utf-8")
    with pytest.raises(DataError, match="is missing.*wrong checksum") as caught:
        datasets.banana()
    assert str(folder / "banana.mat") in str(caught.value)
    server.unlink()
    (folder / "banana.mat").write_text("mine", encoding="utf-8")
    with pytest.raises(DataError, match="is corrupt.*failed"):
        datasets.banana()
    assert (folder / "banana.mat").read_text(encoding="utf-8") == "mine"


def command(capsys, *arguments):
    assert cli.main(["run", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_wdbc_by_default(capsys):
    (score,) = command(capsys, "wdbc", "--seed", 3)
    assert score["seed"] == 3
    assert min(score["weighted"], score["unweighted"]) >= 0.96


@pytest.mark.slow
def test_sinusoid_by_default_with_figures(capsys, tmp_path):
    (score,) = command(capsys, "sinusoid", "--out", tmp_path / "out")
    assert score["weighted"] < 1e-3
    names = {"run-0.npz", "results.json", "risk.png", "cloud.png", "curve.png"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == names


@pytest.mark.slow
def test_diabetes_comes_from_the_users_file(capsys, folder):
    assert cli.main(["run", "diabetes"]) == 1
    assert str(folder / "diabetes.mat") in capsys.readouterr().err
    savemat(folder / "diabetes.mat", {"diabetes": made_up(768, 5)})
    assert cli.main(["run", "diabetes"]) == 1
    assert "wrong columns" in capsys.readouterr().err
    savemat(folder / "diabetes.mat", {"diabetes": made_up(768, 8)})
    scores = command(capsys, "diabetes", "--paper", "--steps", 3, "--beta", 1, 2, "--repeats", 2)
    runs = [(score["seed"], score["beta"], score["steps"]) for score in scores]
    assert runs == [(0, 1, 3), (0, 2, 3), (1, 1, 3), (1, 2, 3)]


def test_the_test_rows_have_no_say():
    x, y = datasets.wdbc()
    spoilt = np.vstack([x[:399], 100 * x[399:]]), np.r_[y[:399], 1 - y[399:]]
    other = dataclasses.replace(EXPERIMENTS["wdbc"], load=lambda: spoilt)
    states = (run_experiment(e, Plan(n_steps=30)).state for e in (EXPERIMENTS["wdbc"], other))
    assert_identical(*states)


@pytest.mark.slow
def test_the_talks_softmax_recipe_learns():
    labels = np.arange(60) % 3
    digits = dataclasses.replace(EXPERIMENTS["semeion"], load=lambda: (np.eye(3)[labels], labels))
    recipe = dataclasses.replace(digits.paper, step_size=0.1, n_steps=300)
    result = run_experiment(dataclasses.replace(digits, training_rows=30), recipe)
    assert result.scores[0]["weighted"] == 1
    assert result.scores[0]["weighted_risk"] < result.history.record["weighted"][0] / 10


@pytest.mark.slow
def test_a_killed_command_resumes_bit_for_bit(capsys, tmp_path):
    job = ["wdbc", "--paper", "--beta", "0.05", "--steps", "2000"]
    path, launch = tmp_path / "a/run-0.npz", [sys.executable, "-m", "proxjax", "run"]
    with subprocess.Popen([*launch, *job, "--out", path.parent]) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert pj.load(path)[0].step < 2000
    before = path.read_bytes()
    assert cli.main(["run", *job, "--seed", "1", "--out", str(path.parent)]) == 1
    assert "another run" in capsys.readouterr().err
    assert path.read_bytes() == before
    resumed, whole = (command(capsys, *job, "--out", tmp_path / name) for name in "ab")
    assert resumed == whole
    assert_identical(pj.load(path), pj.load(tmp_path / "b/run-0.npz"))


@pytest.mark.slow
def test_a_resumed_run_keeps_the_penalty_that_it_chose(tmp_path, monkeypatch):
    job, path = (EXPERIMENTS["sinusoid"], Plan(n_particles=8, n_steps=20)), tmp_path / "run"
    whole = run_experiment(*job)
    run_experiment(*job, steps=5, checkpoint=path)
    monkeypatch.setattr(tuning, "PENALTIES", 1.1 * tuning.PENALTIES)  # another search
    assert run_experiment(*job).scores != whole.scores
    resumed = run_experiment(*job, checkpoint=path)
    assert_identical(resumed.state, whole.state)
    assert resumed.scores == whole.scores


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sinusoid --paper", "no published settings"),
        ("wdbc --beta 0", "--beta"),
        ("wdbc --steps 2.5", "--steps"),
        ("wdbc --repeats 0", "--repeats"),
        ("wdbc --seed -1", "--seed"),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, message):
    assert cli.main(["run", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_out_never_drops_results(capsys, tmp_path):
    job, path = (
        ["wdbc", "--paper", "--beta", 0.05, "--steps", 2, "--out"],
        tmp_path / "results.json",
    )
    path.write_text(theirs := '[{"mine": 1}]', encoding="utf-8")
    assert cli.main(["run", *map(str, job), str(tmp_path)]) == 1
    assert "results.json is not from a run" in capsys.readouterr().err
    assert path.read_text(encoding="utf-8") == theirs
    path.unlink()
    three = command(capsys, *job, tmp_path, "--repeats", 3)
    assert command(capsys, *job, tmp_path) == three[:1]
    assert json.loads(path.read_text(encoding="utf-8")) == three


@pytest.mark.slow
def test_a_beta_beyond_float32_spoils_no_other(capsys):
    scores = command(capsys, "wdbc", "--beta", 1e40, 1e4)
    assert min(score["weighted"] for score in scores) > 0.95


@pytest.mark.slow
def test_a_damaged_compilation_is_written_again(tmp_path):
    def complaints():
        job = [sys.executable, "-m", "proxjax", "run", "wdbc", "--paper", "--steps", "1"]
        return subprocess.run([*job, "--beta", "1"], check=True, capture_output=True).stderr

    complaints()
    entry = max((tmp_path / "compiled").iterdir(), key=os.path.getsize)
    entry.write_bytes(entry.read_bytes()[:100])
    assert complaints() == b""
    assert entry.stat().st_size > 100


def test_the_cache_keeps_only_its_newest_entries(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(cache, "MAX_BYTES", 25)
    cache.enable()  # before there is a folder
    (folder := tmp_path / "compiled").mkdir()
    for name, written in ("a", 3), ("b", 1), ("c", 2):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (written, written))
    os.environ.clear()
    cache.enable()
    assert sorted(os.listdir(folder)) == ["a", "c"]


def test_help_imports_no_jax():
    code = """
import sys
from proxjax.experiments.cli import main
for arguments in ["--help"], ["run", "wdbc", "--wrong"]:
    try:
        main(arguments)
    except SystemExit:
        assert not {"jax", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert tuple(EXPERIMENTS) == cli.NAMES


def test_wdbc_is_scikit_learns():
    x, benign = load_breast_cancer(return_X_y=True)
    assert_identical(datasets.wdbc(), (x, 1 - benign))
