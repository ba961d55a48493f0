"""The `proxjax` command's arguments. JAX is imported only once they have been parsed."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from proxjax.experiments import cache

NAMES = ("wdbc", "banana", "diabetes", "twonorm", "semeion", "sinusoid")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="proxjax", description="Proximal mean-field learning.")
    run = top.add_subparsers(required=True).add_parser("run", help="run one of the experiments")
    add = run.add_argument
    add("name", choices=NAMES)
    add("--paper", action="store_true", help="use the authors' step and the talk's settings")
    add("--steps", type=float, metavar="K", help="stop after K steps")
    add("--beta", type=float, nargs="+", metavar="B", help="inverse temperatures, as one sweep")
    add("--repeats", type=int, default=1, metavar="R", help="runs, with seeds S, S + 1, ...")
    add("--seed", type=int, default=0, metavar="S", help="seeds the split, start and noise")
    add("--out", type=_folder, metavar="DIR", help="keep checkpoints, results and figures; resume")
    add("--json", action="store_true", help="print the results as one JSON list")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    if "jax" not in sys.modules:  # or this is a call from a program, whose settings are its own
        cache.enable()
    from proxjax.experiments import command

    return command.run(args)


def _folder(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ in --out=~/runs
