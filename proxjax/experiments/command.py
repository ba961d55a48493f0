"""What `proxjax run` does."""

import argparse
import dataclasses
import json
import sys
import warnings
from typing import Any

from proxjax._internal import checks
from proxjax.experiments import cache, folder
from proxjax.experiments.catalogue import EXPERIMENTS, Experiment
from proxjax.experiments.runner import Result, run_experiment
from proxjax.hyper import RANGES
from proxjax.training.train import TrainingError


def run(args: argparse.Namespace) -> int:
    """The exit status. Each error or warning is one line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", RuntimeWarning)
            warnings.filterwarnings("always", cache.UNREADABLE.pattern)
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            return _run(args)
    except (OSError, ValueError, TrainingError) as error:
        say(f"proxjax: {error}")
        return 1
    except KeyboardInterrupt:
        say("proxjax: interrupted" + ("; the same command resumes" if args.out else ""))
        return 130


def say(message: str) -> None:
    print(message, file=sys.stderr)


def _show_warning(message: Warning, *_: Any) -> None:
    if not cache.mend(str(message)):
        say(f"proxjax: {message}")


def _run(args: argparse.Namespace) -> int:
    experiment = EXPERIMENTS[args.name]
    recipe = experiment.paper if args.paper else experiment.default
    if recipe is None:
        raise ValueError(f"the talk has no published settings for {args.name}; leave out --paper")
    if args.beta:
        checks.require("--beta", args.beta, *RANGES["beta"])
        recipe = dataclasses.replace(recipe, beta=args.beta if args.beta[1:] else args.beta[0])
    steps = None if args.steps is None else checks.count("--steps", args.steps)
    checks.count("--seed", args.seed, least=0)

    if args.out:
        folder.earlier_scores(args.out)  # refuses a stranger's files before any work is done

    results = []
    for repeat in range(checks.count("--repeats", args.repeats)):
        seed, path = args.seed + repeat, args.out and folder.checkpoint(args.out, repeat)
        if sys.stderr.isatty():
            say(f"{args.name}, seed {seed}: {'compiling' if args.paper else 'choosing a penalty'}")
        results.append(run_experiment(experiment, recipe, seed=seed, steps=steps, checkpoint=path))
        if args.out:
            folder.add_scores(args.out, results[-1].scores)

    scores = [score for result in results for score in result.scores]
    text = json.dumps(scores, indent=2)
    print(text if args.json else _table(args.name, experiment, args.paper, results))
    if args.out:
        from proxjax.experiments import figures  # matplotlib is slow to import

        figures.save(results, args.out)
    return 0 if all(score["converged"] for score in scores) else 1


def _table(name: str, experiment: Experiment, paper: bool, results: list[Result]) -> str:
    accuracy = results[0].split.classes > 0
    show = "{:.2%}".format if accuracy else "{:.2e}".format
    row = "{:>5} {:>8} {:>8} {:>9} {:>11} {:>10}   {}".format
    lines = [
        f"{name}: test {'accuracy' if accuracy else 'mean squared error'}",
        row("seed", "beta", "steps", "weighted", "unweighted", "test risk", "published"),
    ]
    for score in (score for result in results for score in result.scores):
        risk = f"{score['weighted_risk']:.4g}" if score["converged"] else "failed"
        ours = show(score["weighted"]), show(score["unweighted"]), risk
        theirs = _published(experiment, score["beta"] if paper else None)
        lines.append(row(score["seed"], f"{score['beta']:g}", score["steps"], *ours, theirs))
    return "\n".join([*lines, experiment.note] if experiment.note else lines)


def _published(experiment: Experiment, beta: float | None) -> str:
    """The talk's figures at this β, or its best if None."""
    best = max(experiment.published.values(), default=None)
    figures = best if beta is None else experiment.published.get(beta)
    return "{:.2%} weighted, {:.2%} unweighted".format(*figures) if figures else "-"
