"""Refuse a job that cannot fit, from its shapes, before any of it is allocated."""

import functools
import math
from pathlib import Path
from typing import Any

import jax

from proxjax._internal import functions
from proxjax._internal.xla import on_cpu

USABLE_FRACTION = 0.6  # of the memory; the estimates leave out XLA's smaller temporaries
MAX_PAIRED_ON_CPU, MAX_PAIRED = 2**18, 2**21  # particles, where every pair is visited
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
ALWAYS_FITS = 2**28  # bytes


def size_in_bytes(tree: Any) -> int:
    arrays = functions.partition(tree, (*functions.ARRAYS, jax.ShapeDtypeStruct))[0]
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def require_memory(needs: dict[str, int]) -> None:
    """`needs` maps the remedy for each part of a job to that part's bytes."""
    total = sum(needs.values())
    if total > ALWAYS_FITS and total > (usable := USABLE_FRACTION * memory()):
        raise ValueError(
            f"{max(needs, key=needs.__getitem__)}: this job needs about {total / 1e9:.3g} GB, "
            f"and {usable / 1e9:.3g} GB can be used"
        )


def require_pairs(particles: int, user: str) -> None:
    most = MAX_PAIRED_ON_CPU if on_cpu() else MAX_PAIRED
    if particles > most:
        raise ValueError(
            f"particles must number at most {most:,} for {user}, which visits every pair; "
            f"got {particles:,}"
        )


@functools.cache
def memory() -> float:
    """Bytes on all the accelerators; or the host's, within this process's limits."""
    if not on_cpu():
        return jax.device_count() * jax.local_devices()[0].memory_stats()["bytes_limit"]
    import psutil  # only large jobs get here

    limits = [psutil.virtual_memory().total]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limits += [process.rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    if CONTAINER_LIMIT.exists() and (text := CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(text))
    return jax.process_count() * min(limit for limit in limits if limit > 0)
