"""Refuse a job that cannot fit, from its shapes, before any of it is allocated."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import jax

from proxjax._internal import functions
from proxjax._internal.xla import on_cpu

USABLE_FRACTION = 0.6  # of the memory; the estimates leave out XLA's smaller temporaries
MAX_PAIRED_ON_CPU, MAX_PAIRED = 2**18, 2**21  # particles, where every pair is visited
OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
ALWAYS_FITS = 2**28  # bytes


def size_in_bytes(tree: Any) -> int:
    arrays = functions.partition(tree, (*functions.ARRAYS, jax.ShapeDtypeStruct))[0]
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def require_memory(needs: dict[str, int], on_host: bool = False) -> None:
    """`needs` maps the remedy for each part of a job to that part's bytes."""
    total = sum(needs.values())
    if total > ALWAYS_FITS and total > (usable := USABLE_FRACTION * memory(on_host)):
        raise ValueError(
            f"{max(needs, key=needs.__getitem__)}: this job needs about {total / 1e9:.3g} GB, "
            f"and {usable / 1e9:.3g} GB can be used"
        )


def require_pairs(particles: int, user: str, remedy: str = "") -> None:
    most = MAX_PAIRED_ON_CPU if on_cpu() else MAX_PAIRED
    if particles > most:
        raise ValueError(
            f"particles must number at most {most:,} for {user}, which visits every pair; "
            f"got {particles:,}{remedy}"
        )


def require_interaction(particles: int, points: int) -> None:
    remedy = "; give it a batch_size, or in up to three dimensions use Radial with a lattice"
    require_pairs(round((particles * points) ** 0.5), "an interaction", remedy)


def memory(on_host: bool) -> float:
    """Bytes on all the devices; or the host's, within this process's limits."""
    if not on_host:
        # A CPU reports nothing, nor do some accelerators' allocators.
        if each := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
            return jax.device_count() * each
        return jax.process_count() * memory(on_host=True)
    import psutil  # only large jobs get here

    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limits += [process.rlimit(kind)[0] for kind in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA)]
    return min(limit for limit in limits if limit > 0)


def _cgroup_limits() -> Iterator[int]:
    """Those of this process's control group and of all above it, as containers and Slurm set."""
    for line in _lines(OWN_CGROUPS):
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        group = PurePosixPath(path.lstrip("/"))
        for folder in group, *group.parents:
            yield from map(int, filter(str.isdigit, _lines(CGROUPS / controllers / folder / name)))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:  # another system, or a group that a container hides
        return []
