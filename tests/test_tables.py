"""The estimators on tables as they come, with their defaults."""

import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import proxjax as pj
from proxjax.sklearn import ProxLearnClassifier, ProxLearnRegressor
from proxjax.tabular import tuning

OPTIMISED = True
SET = {"n_particles": 32, "n_steps": 150, "weight_decay": 1e-3, "random_state": 0}


def mixed(seed):
    rng = np.random.default_rng(seed)
    size, colour, grade = (
        rng.normal(size=200),
        rng.choice(["red", "blue", None], 200),
        rng.integers(3, size=200),
    )
    unknown, flag = rng.random((2, 200)) < 0.3
    frame = pd.DataFrame(
        {
            "size": np.where(unknown, np.nan, size),
            "colour": colour,
            "grade": pd.Categorical(grade),
            "flag": flag,
            "count": pd.array([None, *[1] * 199], "Int64"),
            "power": ["?", *["7.5"] * 199],
        }
    )
    return frame, np.where(unknown, 3, size) + 2 * (colour == "red") - 2 * (grade == 1) + flag


@pytest.mark.slow
def test_text_categories_booleans_and_missing_values():
    model, (frame, y) = ProxLearnRegressor(**SET).fit(*mixed(0)), mixed(1)
    assert model.score(frame, y) > 0.97
    assert model.n_features_in_ == 6
    unseen = frame.assign(colour="green", flag=pd.array([None] * 200, "boolean"))
    assert np.isfinite(model.predict(unseen)).all()
    as_floats = frame.assign(grade=frame.grade.astype(float))
    np.testing.assert_array_equal(model.predict(as_floats), model.predict(frame))
    with pytest.raises(ValueError, match="'size' of X must hold numbers"):
        model.predict(frame.assign(size="large"))
    rows = mixed(0)[0][["size", "colour"]].to_numpy().tolist()
    assert ProxLearnRegressor(**SET).fit(rows, mixed(0)[1]).score(rows, mixed(0)[1]) > 0.6


def test_sparse_input_equals_dense():
    frame, y = mixed(0)
    results = [
        make_pipeline(OneHotEncoder(sparse_output=sparse), ProxLearnClassifier(**SET))
        .fit(frame[["colour", "grade"]], y > 1)
        .predict_proba(frame[["colour", "grade"]])
        for sparse in (True, False)
    ]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("activation", [jax.nn.silu, lambda z: z * z])
@pytest.mark.slow
def test_any_setting_pickles(activation):
    options = {"activation": activation, "optimizer": optax.scale_by_adam(), "warm_start": True}
    model = ProxLearnRegressor(**SET, **options).fit(*mixed(0))
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(*(m.fit(*mixed(1)).predict(mixed(2)[0]) for m in (model, copy)))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_estimators_of_the_first_release_load_and_predict_the_same():
    """The file was pickled by release 0.1.0. Never write it again."""
    saved = pickle.loads((Path(__file__).parent / "fixtures/estimators-0.1.0.pkl").read_bytes())
    x, classifier, regressor = saved["x"], saved["classifier"], saved["regressor"]
    np.testing.assert_allclose(classifier.predict_proba(x), saved["probabilities"], atol=1e-6)
    np.testing.assert_allclose(regressor.predict(x), saved["predictions"], atol=1e-5)
    assert classifier.history_.step[-1] == 30
    assert regressor.set_params(warm_start=True).fit(x, saved["predictions"]).n_iter_ == 60
    with pytest.raises(ValueError, match="fit again"):
        regressor.predict(x, return_std=True)


def against_logistic_regression(x, y, rows):
    ours = ProxLearnClassifier(random_state=0).fit(x[:rows], y[:rows])
    theirs = LogisticRegression().fit(x[:rows], y[:rows])
    assert ours.predict_proba(x[:rows])[:, 1].mean() == pytest.approx(y[:rows].mean(), rel=0.02)
    return np.divide(*(log_loss(y[rows:], m.predict_proba(x[rows:])) for m in (ours, theirs)))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_rare_positives(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(10_000, 5))
    y = rng.random(len(x)) < expit(x @ [1, -1, 0.5, 0, 0] - 4.9)
    assert against_logistic_regression(x, y, 500) < 1.15


@pytest.mark.slow
def test_rare_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3))
    y = rng.random(len(x)) < expit(x @ [1.5, -1, 0.5])
    assert (
        against_logistic_regression(np.c_[x, np.eye(300)[rng.integers(300, size=2000)]], y, 200)
        < 1.15
    )


@pytest.mark.slow
def test_the_search_is_shown_and_goes_past_its_edge(capsys, monkeypatch):
    monkeypatch.setattr(tuning, "PENALTIES", np.array([0.64, 0.16, 0.04]))  # all too heavy
    x = np.random.default_rng(0).normal(size=(150, 3))
    model = ProxLearnRegressor(random_state=0, n_bins=0, verbose=1).fit(x, x[:, 0] * x[:, 1])
    results = pd.DataFrame(model.cv_results_)
    assert results.param_weight_decay[results.rank_test_score.argmin()] < 0.04
    assert model.weight_decay_ < 0.02
    assert capsys.readouterr().out.count("held-out loss") == len(results)


@pytest.mark.slow
def test_bins_resolve_a_column_that_spans_five_decades():
    exponents = np.random.default_rng(0).uniform(-2.5, 2.5, (600, 3))
    x, y = 10**exponents, np.sin(2 * exponents[:, 0])
    binned, plain = (
        ProxLearnRegressor(random_state=0, n_bins=count)
        .fit(x[:150], y[:150])
        .score(x[150:], y[150:])
        for count in (12, 0)
    )
    assert 1 - binned < 0.7 * (1 - plain)


@pytest.mark.slow
def test_intervals_cover_and_widen_with_the_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (3000, 3))
    clean = np.floor(6 * x[:, 0]) % 2 + np.floor(4 * x[:, 1]) % 2
    y = clean + 0.1 * (1 + clean) * rng.standard_t(5, len(x))
    model = ProxLearnRegressor(random_state=0).fit(x[:600], y[:600])
    prediction, deviation = model.predict(x[600:], return_std=True)
    assert 0.85 < np.mean(np.abs(prediction - y[600:]) <= 1.645 * deviation) < 0.95
    assert deviation[clean[600:] == 2].mean() > 1.2 * deviation[clean[600:] == 0].mean()


@pytest.mark.parametrize("activation", ["relu", "tanh"])
@pytest.mark.slow
def test_the_cloud_and_its_neuron_are_the_whole_model(activation):
    rng = np.random.default_rng(0)
    x = rng.normal(5, 2, (150, 3))
    y = np.digitize(x[:, 0] + rng.logistic(size=150), [4, 7])
    model = ProxLearnClassifier(activation=activation, random_state=0).fit(x, y)
    logits = pj.predict(model.cloud_, (x - model.mean_) / model.scale_, model.neuron_)
    np.testing.assert_allclose(jax.nn.softmax(logits), model.predict_proba(x), atol=1e-4)
    linear = LogisticRegression().fit(x, y).predict_proba(x)
    assert np.abs(model.predict_proba(x) - linear).mean() < 0.03
