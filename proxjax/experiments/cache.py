"""The command's compilations on disk, so that a second run compiles nothing."""

import contextlib
import os
import re
from pathlib import Path

import platformdirs

MAX_BYTES = 2**27
FOLDER_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")


def enable() -> None:
    """Call this before JAX is imported. A user's own settings come first."""
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if FOLDER_VARIABLE not in os.environ:
        folder = platformdirs.user_cache_path("proxjax") / "compiled"
        os.environ[FOLDER_VARIABLE] = str(folder)
        trim(folder)


def trim(folder: Path) -> None:
    """Delete the oldest entries that lie past MAX_BYTES.

    JAX's own bound would lock the folder at each use, and in jax 0.10 one entry that was written
    without it makes every later write fail.
    """
    with contextlib.suppress(OSError):  # another run may be trimming it too
        total = 0
        for entry in sorted(folder.iterdir(), key=os.path.getmtime, reverse=True):
            if (total := total + entry.stat().st_size) > MAX_BYTES:
                entry.unlink()


def mend(warning: str) -> bool:
    """If JAX warns of a damaged entry, delete those of its name, so that it is written again."""
    if not ((match := UNREADABLE.match(warning)) and (folder := os.environ.get(FOLDER_VARIABLE))):
        return False
    with contextlib.suppress(OSError):
        for entry in Path(folder).glob(f"{match[1]}-*"):
            entry.unlink()
    return True
