"""A checkpoint as a file: a NumPy archive of named arrays and one JSON header. No pickle."""

import contextlib
import glob
import json
import os
import time
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np

from proxjax._internal import hosts

Arrays = dict[str, Any]

RETRY_SECONDS = 0.05


class CheckpointError(ValueError):
    """The file is damaged, in use, or belongs to another run. It has been left as it was."""


def real_path(path: str | os.PathLike) -> Path:
    """The file itself. Replacing a link to it would leave it stale."""
    return Path(path).expanduser().resolve()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be its only writer. The system frees the lock if this process is killed."""
    import filelock  # slow to import, and most runs save nothing

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(f"{path}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise CheckpointError(f"{path} is in use by another run; wait, or save elsewhere") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


@contextlib.contextmanager
def replacing(path: Path, patience: float = 2) -> Iterator[IO[bytes]]:
    """Replace the file in one move, so that a crash or a full disk leaves the old one whole.

    Windows forbids that while another program reads it, so this tries for `patience` seconds.
    """
    for stale in path.parent.glob(f"{glob.escape(path.name)}.*.partial"):  # left by a kill
        stale.unlink(missing_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for _ in range(round(patience / RETRY_SECONDS)):
            with contextlib.suppress(PermissionError):
                partial.replace(path)
                return
            time.sleep(RETRY_SECONDS)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}: could not save {path}") from error
    finally:
        partial.unlink(missing_ok=True)


def pack(header: dict[str, Any], arrays: Arrays) -> Arrays:
    """The archive's entries, on the host. Every process must call this."""
    packed, dtypes, keys = {}, {}, {}
    for name, array in arrays.items():
        packed[name] = values = hosts.to_host(array)
        if hosts.is_key(array):
            keys[name] = str(jax.random.key_impl(array))
        elif values.dtype.isbuiltin != 1 and not issubclass(
            values.dtype.type, np.number | np.bool_
        ):
            dtypes[name], packed[name] = values.dtype.name, values.view(f"u{values.itemsize}")
    return {"header": json.dumps(header | {"dtypes": dtypes, "keys": keys}), **packed}


def write(path: Path, packed: Arrays, patience: float) -> None:
    with replacing(path, patience) as file:
        np.savez(file, **packed)


def read(path: Path) -> tuple[dict[str, Any], Arrays]:
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip() is not None:
                raise ValueError("wrong checksum")
            file.seek(0)
            arrays = dict(np.load(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").item())
            header["format"] = int(header["format"])
            for name, dtype in header.get("dtypes", {}).items():
                arrays[name] = arrays[name].view(jnp.dtype(dtype))
            for name, generator in header.get("keys", {}).items():
                arrays[name] = jax.random.wrap_key_data(arrays[name], impl=generator)
        except Exception as error:  # damage takes many forms
            raise CheckpointError(
                f"{path} is damaged, or is no proxjax checkpoint ({error}); "
                "move it away to start again"
            ) from error
    return header, arrays
