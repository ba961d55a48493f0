"""The folder that `--out` fills. It only ever gains results."""

import json
from pathlib import Path
from typing import Any

from proxjax.training import archive

FIGURES = ("risk", "sweep", "cloud", "boundary", "curve")


def checkpoint(folder: Path, repeat: int) -> Path:
    return folder / f"run-{repeat}.npz"


def earlier_scores(folder: Path) -> list[dict[str, Any]]:
    """What results.json holds. It refuses a folder in which it would overwrite another's files."""
    path = folder / "results.json"
    ours = checkpoint(folder, 0).exists()
    for file in path, *(folder / f"{name}.png" for name in FIGURES):
        if file.exists() and not ours:
            raise ValueError(f"{file} is not from a run in that folder; give --out another one")
    try:
        scores = json.loads(path.read_text(encoding="utf-8")) if path.exists() else []
        if isinstance(scores, list) and all(
            {"seed", "beta", "weighted"} <= s.keys() for s in scores
        ):
            return scores
    except (ValueError, AttributeError):
        pass
    raise ValueError(f"{path} was not written by proxjax; move it, or give --out another folder")


def add_scores(folder: Path, scores: list[dict[str, Any]]) -> None:
    """Put them in results.json, in place of those with the same seed and β."""
    with archive.locked(path := archive.real_path(folder / "results.json")):
        merged = {(s["seed"], s["beta"]): s for s in [*earlier_scores(folder), *scores]}
        with archive.replacing(path) as file:
            file.write(f"{json.dumps(list(merged.values()), indent=2)}\n".encode())
