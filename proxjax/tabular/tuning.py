"""Choose the penalty, the bins and the length on held-out training rows."""

import contextvars
import dataclasses
import itertools
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from proxjax._internal import checks
from proxjax.state import State
from proxjax.tabular.table import Plan, Table, outputs, rounded
from proxjax.trajectory.drivers import run

RATIO = 4  # between neighbouring penalties
PENALTIES = 0.04 / RATIO ** np.arange(4.0)  # tried first, for up to 1,000 rows
LEAST_PENALTY, MOST_PENALTY = 1e-6, 1
LONG_TABLE, MAX_HELD_OUT = 4096, 10_000  # past so many rows, one held-out fifth is enough
LONGER, MOST_ROUNDS, WORTHWHILE = 3, 2, 0.97
BINS_EVIDENCE = 3  # nats by which the bins must help, since they have more room to overfit
FLAT = 1e-3  # outputs that vary less than this are a constant
MAX_WORK = 3e6  # steps times parameters a neuron, past which a run is not made longer
THREADED_SIZE = 2**16  # numbers; a larger table keeps the cores busy by itself


class Trial(NamedTuple):
    """A plan, its outputs on the held-out rows, their mean loss, and each fold's cloud."""

    plan: Plan
    outputs: np.ndarray
    loss: float
    clouds: list[State]


class Search:
    """Trials of plans on the folds of one table. `trials` keeps them all."""

    def __init__(self, table: Table, n_folds: int, seed: int, verbose: bool = False) -> None:
        self.table, self.seed, self.verbose = table, seed, verbose
        self.folds = _folds(table, checks.count("n_folds", n_folds, least=2), seed)
        self.trials: list[Trial] = []
        self.blend: list[tuple[Trial, float]] = []
        self._began = time.perf_counter()

    @property
    def held_out(self) -> Table:
        """The rows of a trial's outputs."""
        return self.table.take(np.concatenate(self.folds))

    def choose(self, plan: Plan) -> list[tuple[Plan, float]]:
        """The plan with its `weight_decay` and `n_steps` filled in, with a share of 1. Or two,
        with and without its bins, and the shares in which to blend their networks."""
        rows = len(self.table.x)
        batch = plan.batch(rounded(rows)) or rows
        steps = min(max(400 if rows > 256 else 200, 8 * rows // batch), 2000)
        free_penalty, free_length = plan.weight_decay is None, plan.n_steps is None
        steps = checks.count("n_steps", steps if free_length else plan.n_steps)
        penalties = PENALTIES * min(1, math.sqrt(1000 / rows))
        if not free_penalty:
            checks.shaped("weight_decay", plan.weight_decay, ())
            penalties = np.array([plan.weight_decay], float)
        plain = dataclasses.replace(plan, n_steps=steps, n_bins=0)
        if not self.folds or not (free_penalty or free_length):
            return [(dataclasses.replace(plain, weight_decay=float(np.median(penalties))), 1.0)]

        best = [self._best_penalty(plain, penalties, free_penalty)]
        if self.table.bins(plan) is not None:
            around = best[0].plan.weight_decay * np.array([RATIO, 1.0][not free_penalty :])
            binned = dataclasses.replace(plain, n_bins=plan.n_bins)
            best.append(self._best_penalty(binned, around, free_penalty))
        if free_length:
            best = [self._best_length(t, free_penalty) if s else t for t, s in self._blend(best)]
        self.blend = [(trial, share) for trial, share in self._blend(best) if share]
        return [(self._between(trial), share) for trial, share in self.blend]

    def try_once(self, plan: Plan) -> None:
        """If `choose` had no choice to make, try its plan on one fold, for held-out outputs."""
        if not self.blend:
            self.folds = self.folds[:1]
            self.blend = [(self.attempt(plan), 1.0)]

    def held_out_outputs(self) -> tuple[Table, np.ndarray]:
        """Those of the blend that was chosen."""
        return self.held_out, np.sum([share * trial.outputs for trial, share in self.blend], axis=0)

    def attempt(self, plan: Plan) -> Trial:
        return self._attempt_all([plan])[0]

    def _attempt_all(self, plans: list[Plan]) -> list[Trial]:
        count = len(self.folds)
        jobs = [(plan, number) for plan in plans for number in range(count)]
        # A first fit goes alone, or each thread would compile it.
        alone = not any(trial.plan.n_bins == plans[0].n_bins for trial in self.trials)
        context = contextvars.copy_context()  # which holds the traces of `Plan.traced_once`

        def fit(job: tuple[Plan, int]) -> tuple[np.ndarray, State]:
            return context.copy().run(self._fit, job)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            each: Any = pool.map if self.table.x.size <= THREADED_SIZE else map
            fits = itertools.chain([fit(jobs[0])] if alone else [], each(fit, jobs[alone:]))
            try:
                for plan in plans:
                    parts, clouds = zip(*itertools.islice(fits, count), strict=True)
                    found = np.concatenate(parts)
                    self.trials.append(Trial(plan, found, self.held_out.loss(found), list(clouds)))
                    self.report(plan, f"held-out loss {self.trials[-1].loss:.4g}")
            finally:  # so that Ctrl-C waits only for those under way
                pool.shutdown(cancel_futures=True)
        return self.trials[-len(plans) :]

    def _fit(self, job: tuple[Plan, int]) -> tuple[np.ndarray, State]:
        """The outputs on one fold, of a network that was trained on the others."""
        (plan, number), table = job, self.table
        # Weightless rows, in place of fewer, so that every fit shares one compilation.
        held, weight = self.folds[number], table.weight.copy()
        weight[held] = 0
        start, risk = table.start(plan, self.seed + 1 + number), table.risk(plan, weight)
        state, history = run(start, risk, plan.schedule(), plan.n_steps, every=plan.n_steps)
        found = outputs(state, table.x[held], risk.neuron) + table.intercept
        return found if np.asarray(history.converged).all() else found * np.nan, state

    def results(self) -> dict[str, Any]:
        """The trials, in the layout of `GridSearchCV`'s. A score is minus the held-out loss."""
        names = ("weight_decay", "n_bins", "n_steps")
        params = [{name: getattr(trial.plan, name) for name in names} for trial in self.trials]
        scores = np.array([-trial.loss for trial in self.trials])
        columns = {f"param_{name}": np.array([row[name] for row in params]) for name in names}
        ranks = np.argsort(np.argsort(-scores, kind="stable")) + 1
        return columns | {"params": params, "mean_test_score": scores, "rank_test_score": ranks}

    def report(self, plan: Plan, outcome: str) -> None:
        if self.verbose:
            setting = (
                f"weight_decay {plan.weight_decay:.2g}, {plan.n_bins} bins, {plan.n_steps} steps"
            )
            print(f"[{time.perf_counter() - self._began:.1f} s] {setting}: {outcome}", flush=True)

    def _best_penalty(self, plan: Plan, penalties: np.ndarray, extend: bool) -> Trial:
        """The best of these, heaviest first; and of more, for as long as it is at an edge."""

        def penalised(penalty: float) -> Plan:
            return dataclasses.replace(plan, weight_decay=float(penalty))

        trials = self._attempt_all(list(map(penalised, penalties)))
        while True:
            place = int(np.argmin([trial.loss for trial in trials]))
            penalty = trials[place].plan.weight_decay
            constant = trials[place].outputs.std(axis=0).max() < FLAT  # as heavier ones would be
            if extend and place == len(trials) - 1 and penalty / RATIO >= LEAST_PENALTY:
                trials.append(self.attempt(penalised(penalty / RATIO)))
            elif extend and place == 0 and not constant and penalty * RATIO <= MOST_PENALTY:
                trials.insert(0, self.attempt(penalised(penalty * RATIO)))
            else:
                return trials[place]

    def _best_length(self, best: Trial, free_penalty: bool) -> Trial:
        """If a light penalty won, the data reward a closer fit: run for longer while that pays."""
        for _ in range(MOST_ROUNDS):
            if free_penalty and best.plan.weight_decay > PENALTIES[2]:
                break
            longer = dataclasses.replace(best.plan, n_steps=LONGER * best.plan.n_steps)
            if longer.n_steps * self.table.neuron(longer).size(self.table.x.shape[1]) > MAX_WORK:
                break
            trial = self.attempt(longer)
            if free_penalty and trial.loss < best.loss:
                lighter = dataclasses.replace(longer, weight_decay=longer.weight_decay / RATIO)
                trial = min(trial, self.attempt(lighter), key=lambda trial: trial.loss)
            best, gain = min(best, trial, key=lambda trial: trial.loss), trial.loss / best.loss
            if not gain < WORTHWHILE:
                break
        return best

    def _blend(self, trials: list[Trial]) -> list[tuple[Trial, float]]:
        if len(trials) == 1:
            return [(trials[0], 1.0)]
        rows, shares = self.held_out, np.linspace(0, 1, 5)
        losses = [rows.loss((1 - s) * trials[0].outputs + s * trials[1].outputs) for s in shares]
        share = float(shares[np.argmin(self.nats(np.array(losses)) + BINS_EVIDENCE * shares)])
        return [(trials[0], 1 - share), (trials[1], share)]

    def _between(self, best: Trial) -> Plan:
        """Its plan, with the penalty averaged over a curve through the losses, by likelihood.

        With many rows that is the foot of the curve. With a handful of positives, whose best
        penalty is luck, it is the middle of those that cannot be told apart.
        """
        alike = (best.plan.n_bins, best.plan.n_steps)
        trials = [t for t in self.trials if (t.plan.n_bins, t.plan.n_steps) == alike]
        trials = sorted((t for t in trials if t.loss < np.inf), key=lambda t: t.plan.weight_decay)
        if len(trials) < 3:
            return best.plan
        logs = np.log([trial.plan.weight_decay for trial in trials])
        nats = self.nats(np.array([trial.loss for trial in trials]))
        line = np.linspace(logs[0], logs[-1], 200)
        curve, middle = np.interp(line, logs, nats), int(np.clip(nats.argmin(), 1, len(nats) - 2))
        near, three = np.abs(line - logs[middle]) < math.log(RATIO), slice(middle - 1, middle + 2)
        curve[near] = np.polyval(np.polyfit(logs[three], nats[three], 2), line[near])
        penalty = np.exp(np.average(line, weights=np.exp(curve.min() - curve)))
        return dataclasses.replace(best.plan, weight_decay=float(penalty))

    def nats(self, losses: np.ndarray) -> np.ndarray:
        """Minus the log-likelihood of the held-out rows, up to a constant."""
        rows = sum(map(len, self.folds))
        return rows * (losses if self.table.classes else np.log(losses + 1e-12) / 2)


def _folds(table: Table, count: int, seed: int) -> list[np.ndarray]:
    """The numbers of held-out rows, each fold spread evenly over the classes or targets' range."""
    rows = len(table.x)
    if rows < 2 * count:
        return []
    rank = table.y if table.y.ndim == 1 else table.y.argmax(1) if table.classes else table.y[:, 0]
    order = np.lexsort((np.random.default_rng(seed).random(rows), rank))
    if rows > LONG_TABLE:
        return [order[2 :: max(5, rows // MAX_HELD_OUT)]]
    return [order[fold::count] for fold in range(count)]
