import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import proxjax as pj
from proxjax.sklearn import ProxLearnClassifier, ProxLearnRegressor

RNG = np.random.default_rng(0)
X, X_TEST = RNG.normal(size=(2, 120, 4))
SET = {"n_particles": 32, "n_steps": 100, "weight_decay": 1e-3, "random_state": 0}
EXCEPTIONS = {
    f"check_sample_weight_equivalence_on_{kind}_data": "Adam amplifies float32 rounding past 1e-7"
    for kind in ("dense", "sparse")
}


def ring(x):
    return np.hypot(x[:, 0], x[:, 1]) > 1.2


def bands(x):
    return np.digitize(x[:, 0], [-0.4, 0.4])


@parametrize_with_checks(
    [ProxLearnClassifier(**SET), ProxLearnRegressor(**SET)],
    expected_failed_checks=lambda _: EXCEPTIONS,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.slow
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_defaults_learn_a_ring_from_awkward_columns():
    def frame(x):
        columns = {"far": 1e9 + x[:, 0], "tiny": 1e-9 * x[:, 1], "fixed": 7, "again": x[:, 0]}
        return pd.DataFrame(columns)

    x = X[np.argsort(ring(X))]  # sorted by class
    model = ProxLearnClassifier(random_state=0).fit(frame(x), np.where(ring(x), "out", "in"))
    assert model.score(frame(X_TEST), np.where(ring(X_TEST), "out", "in")) > 0.9
    assert model.feature_names_in_.tolist() == ["far", "tiny", "fixed", "again"]
    assert model.history_.converged.all()
    assert pj.effective_sample_size(model.cloud_) > 64


@pytest.mark.slow
def test_defaults_penalise_noise_more_than_signal():
    noise = ProxLearnRegressor(random_state=0).fit(X, RNG.normal(size=len(X)))
    signal = ProxLearnRegressor(random_state=0).fit(X, 1e6 + 1e3 * X[:, 0] * X[:, 1])
    assert noise.weight_decay_ > 10 * signal.weight_decay_
    assert noise.predict(X_TEST).std() < 0.4
    assert signal.score(X_TEST, 1e6 + 1e3 * X_TEST[:, 0] * X_TEST[:, 1]) > 0.9


@pytest.mark.slow
def test_heavy_tailed_targets():
    model = ProxLearnRegressor(random_state=0).fit(X, 3 * X[:, 0] + RNG.standard_t(2, len(X)))
    assert model.score(X_TEST, 3 * X_TEST[:, 0]) > 0.8


def test_labels_of_any_kind_and_a_middle_class():
    numbered = ProxLearnClassifier(**SET).fit(X, bands(X))
    assert numbered.score(X_TEST, bands(X_TEST)) > 0.85
    for names in np.array([-5, 3, 700]), np.array(["a", "b", "c"], object):
        named = ProxLearnClassifier(**SET).fit(X.tolist(), names[bands(X)].tolist())
        np.testing.assert_array_equal(named.predict(X), names[numbered.predict(X)])
    assert ProxLearnClassifier(**SET).fit(X, ring(X)).predict(X).dtype == bool


@pytest.mark.slow
def test_a_class_of_two_rows_and_more_columns_than_rows():
    labels = np.r_[[0] * 14, [1] * 14, 2, 2]
    x = RNG.normal(size=(30, 60)) + 4 * np.eye(3)[labels].repeat(20, axis=1)
    assert ProxLearnClassifier(n_particles=32, random_state=0).fit(x, labels).score(x, labels) == 1


def test_sample_weights_act_as_repeated_rows():
    counts, y = np.arange(120) % 3, X[:, 0] + RNG.normal(size=120)
    settings = SET | {"activation": "tanh", "weight_decay": 0.01}
    weighted = ProxLearnRegressor(**settings).fit(X, np.where(counts, y, 1e30), counts)
    repeated = ProxLearnRegressor(**settings).fit(X.repeat(counts, axis=0), y.repeat(counts))
    np.testing.assert_allclose(weighted.predict(X_TEST), repeated.predict(X_TEST), atol=1e-3)


def test_warm_start_goes_on_from_the_cloud():
    model = ProxLearnClassifier(**SET, warm_start=True).fit(X, ring(X))
    first = model.history_.risk
    assert model.fit(X, ring(X)).history_.risk[0] < first[0] / 3
    assert model.n_iter_ == 200
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match="cannot add classes"):
        model.fit(X, bands(X))
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_choices_by_hand():
    chosen = {"activation": jnp.sin, "optimizer": optax.ema(0.5), "batch_size": 32}
    model = ProxLearnRegressor(**SET, **chosen, step_size=0.5).fit(X, X[:, :2])
    assert model.score(X_TEST, X_TEST[:, :2]) > 0.85


@pytest.mark.slow
def test_pipeline_search_and_pickle():
    pipeline = make_pipeline(StandardScaler(), ProxLearnClassifier(**SET))
    search = GridSearchCV(pipeline, {"proxlearnclassifier__weight_decay": [1, 1e-3]}, n_jobs=2)
    best = search.fit(X, ring(X)).best_estimator_
    assert best[-1].weight_decay_ == 1e-3
    for same in pickle.loads(pickle.dumps(best)), clone(best).fit(X, ring(X)):
        np.testing.assert_array_equal(same.predict_proba(X), best.predict_proba(X))


def test_other_lengths_do_not_recompile(caplog):
    model = ProxLearnClassifier(**SET).fit(X, ring(X))
    model.predict(X)
    with jax.log_compiles():
        model.fit(X[1:], ring(X[1:]))
        for rows in 1, 7, 1500:
            model.predict(np.zeros((rows, 4)))
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("message", "settings", "x", "y"),
    [
        ("infinity", {}, np.abs(X) * np.inf, ring(X)),
        (
            "'when'.*Timestamp",
            {},
            pd.DataFrame({"when": pd.date_range("2020", periods=120)}),
            ring(X),
        ),
        ("'tags'.*list", {}, pd.DataFrame({"x": X[:, 0], "tags": [[1]] * 120}), ring(X)),
        ("1 class", {}, X, np.ones(120)),
        ("activation", {"activation": "gelu"}, X, ring(X)),
        ("beta", {"beta": -1}, X, ring(X)),
        ("beta", {"beta": [1, 2]}, X, ring(X)),
        ("n_particles", {"n_particles": 0}, X, ring(X)),
        ("batch_size", {"batch_size": "all"}, X, ring(X)),
    ],
)
def test_mistakes_are_named(message, settings, x, y):
    with pytest.raises((ValueError, TypeError), match=message):
        ProxLearnClassifier(**settings).fit(x, y)
