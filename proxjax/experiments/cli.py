"""The `proxjax` command's arguments. JAX is imported only once they have been parsed."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs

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
    add("--out", type=Path, metavar="DIR", help="keep checkpoints, results and figures; resume")
    add("--json", action="store_true", help="print the results as one JSON list")
    return top


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    if "jax" not in sys.modules:  # or this is a call from a program, whose settings are its own
        _use_compilation_cache()
    from proxjax.experiments import command
    from proxjax.training.train import TrainingError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", RuntimeWarning)
            warnings.showwarning = lambda message, *_: say(f"proxjax: {message}")  # type: ignore
            return command.run(args)
    except (OSError, ValueError, TrainingError) as error:
        say(f"proxjax: {error}")
        return 1
    except KeyboardInterrupt:
        say("proxjax: interrupted" + ("; the same command resumes" if args.out else ""))
        return 130


def _use_compilation_cache() -> None:
    """A second run of the command then compiles nothing. A user's own settings come first."""
    folder = platformdirs.user_cache_path("proxjax") / "compiled"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def say(message: Any) -> None:
    print(message, file=sys.stderr)
