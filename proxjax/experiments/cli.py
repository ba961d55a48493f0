"""The `proxjax` command."""

import argparse
import dataclasses
import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from proxjax import checks
from proxjax.experiments.catalogue import EXPERIMENTS, Experiment
from proxjax.experiments.runner import Result, run_experiment
from proxjax.training import TrainingError


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="proxjax", description="Proximal mean-field learning.")
    run = top.add_subparsers(required=True).add_parser("run", help="run one of the experiments")
    add = run.add_argument
    add("name", choices=EXPERIMENTS)
    add("--paper", action="store_true", help="use the authors' step and the talk's settings")
    add("--steps", type=float, metavar="K", help="stop after K steps")
    add("--beta", type=float, nargs="+", metavar="B", help="inverse temperatures, as one sweep")
    add("--repeats", type=int, default=1, metavar="R", help="runs, with seeds S, S + 1, ...")
    add("--seed", type=int, default=0, metavar="S", help="seeds the split, start and noise")
    add("--out", type=Path, metavar="DIR", help="keep checkpoints, results and figures; resume")
    add("--json", action="store_true", help="print the results as one JSON list")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", RuntimeWarning)
            warnings.showwarning = lambda message, *_: _say(f"proxjax: {message}")  # type: ignore
            return _run(args)
    except (OSError, ValueError, TrainingError) as error:
        _say(f"proxjax: {error}")
        return 1
    except KeyboardInterrupt:
        _say("proxjax: interrupted" + ("; the same command resumes" if args.out else ""))
        return 130


def _run(args: argparse.Namespace) -> int:
    experiment = EXPERIMENTS[args.name]
    recipe = experiment.paper if args.paper else experiment.default
    if recipe is None:
        raise ValueError(f"the talk has no published settings for {args.name}; leave out --paper")
    if args.beta:
        checks.positive("--beta", args.beta)
        recipe = dataclasses.replace(recipe, beta=args.beta if args.beta[1:] else args.beta[0])
    steps = None if args.steps is None else checks.count("--steps", args.steps)
    checks.count("--seed", args.seed, least=0)

    results = []
    for repeat in range(checks.count("--repeats", args.repeats)):
        seed, path = args.seed + repeat, args.out and args.out / f"run-{repeat}.npz"
        if sys.stderr.isatty():
            _say(f"{args.name}, seed {seed}: {'compiling' if args.paper else 'choosing a penalty'}")
        results.append(run_experiment(experiment, recipe, seed=seed, steps=steps, checkpoint=path))

    scores = [score for result in results for score in result.scores]
    text = json.dumps(scores, indent=2)
    print(text if args.json else _table(args.name, experiment, args.paper, results))
    if args.out:
        from proxjax.experiments import figures  # matplotlib is slow to import

        (args.out / "results.json").write_text(text + "\n")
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


def _say(message: Any) -> None:
    print(message, file=sys.stderr)
