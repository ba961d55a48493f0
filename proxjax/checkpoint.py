"""Checkpoint files: a NumPy archive of named arrays and one JSON header. No pickle."""

import glob
import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from proxjax.state import Anchor, State
from proxjax.trajectory import History

FORMAT = 1
Arrays = dict[str, np.ndarray]


class CheckpointError(ValueError):
    """The file is damaged, or belongs to another run. It has been left as it was."""


def load(path: str | os.PathLike, like: Any = None) -> tuple[Any, History]:
    """The state and history that `train` saved. A record comes back as arrays by name.

    Args:
        like: a state of the same kind, needed for an optimiser or a deep network.
    """
    _, arrays = read(Path(path))
    plain: Any = State(*[0] * 5, Anchor(0, 0), None, None)  # type: ignore[call-arg, arg-type]
    prefix = "history/record/"
    record = {name.removeprefix(prefix): 0 for name in arrays if name.startswith(prefix)}
    history = History(*[0] * 5, 0 if prefix[:-1] in arrays else record or None)  # type: ignore
    try:
        state = restore(arrays, "state", plain if like is None else like)
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}; pass the run's first state as `like`") from None
    return jax.device_put(state), restore(arrays, "history", history)


def to_host(array: Any) -> np.ndarray:
    """The whole array, even if other processes hold parts of it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def named(prefix: str, tree: PyTree) -> dict[str, Any]:
    """The leaves by their paths, which are the file's names for them."""
    return {
        f"{prefix}/{jax.tree_util.keystr(path, simple=True, separator='/')}".rstrip("/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def restore(arrays: Arrays, prefix: str, like: PyTree) -> PyTree:
    names = named(prefix, like)
    if odd := names.keys() ^ {name for name in arrays if name.startswith(f"{prefix}/")}:
        raise CheckpointError(f"the saved {prefix} has another structure, at {min(odd)}")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in names])


def write(path: Path, header: dict[str, Any], arrays: Arrays) -> None:
    """Replace the file in one move, so that a crash or a full disk leaves the old one whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for stale in path.parent.glob(f"{glob.escape(path.name)}.*.partial"):  # left by a kill
        stale.unlink(missing_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            text = json.dumps({"format": FORMAT, **header})
            np.savez(file, allow_pickle=False, header=text, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}: could not save {path}") from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], Arrays]:
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip() is not None:
                raise ValueError("wrong checksum")
            file.seek(0)
            arrays = dict(np.load(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").item())
            version = header["format"]
        except Exception as error:  # damage takes many forms
            raise CheckpointError(
                f"{path} is damaged, or is no proxjax checkpoint ({error}); "
                "move it away to start again"
            ) from error
    if version != FORMAT:
        raise CheckpointError(f"{path} has format {version}, not {FORMAT}; upgrade proxjax")
    return header, arrays
