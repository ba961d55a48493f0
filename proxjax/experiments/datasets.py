"""The talk's data sets, as features and class numbers.

Credit: WDBC, Wolberg, Street and Mangasarian (UCI); Semeion, Tattile and the Semeion Research
Center (UCI); banana, Rätsch; twonorm, Breiman.
"""

import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np

Rows = tuple[np.ndarray, np.ndarray]

SOURCE = (
    "https://raw.githubusercontent.com/zalexis12/Proximal-Mean-Field-Learning/"
    "d89e97ee1f602aa4e46e2997c28b29a20e3f85e1/"
)
FILES = {
    "banana.mat": (
        "BinaryClassificationOnJetson",
        "8bf61d036c6402374f72726dcad6c4ce3757a12b05ed86f8aa981d39bf0376cc",
    ),
    "twonorm.mat": (
        "BinaryClassificationOnJetson",
        "c929036d8d946d29efbabd35762b59391ab5e0efd9249f3141be2f8bfb9bf6a1",
    ),
    "semeion.data": (
        "MultiClassTestCaseOnJetson",
        "f43228ae3da5ea6a3c95069d53450b86166770e3b719dcc333182128fe08d4b1",
    ),
}


class DataError(OSError):
    """A data file is missing or wrong. The message says which file goes where."""


def folder() -> Path:
    import pooch  # this and SciPy's reader are slow to import, and WDBC needs neither

    return Path(os.environ.get("PROXJAX_DATA") or pooch.os_cache("proxjax")).expanduser()


def fetch(name: str) -> str:
    """The path of a file whose checksum is right, downloaded if need be."""
    import pooch

    directory, checksum = FILES[name]
    url, path = f"{SOURCE}{directory}/{name}", folder() / name
    try:
        return pooch.retrieve(url, f"sha256:{checksum}", name, path.parent)
    except (OSError, ValueError) as error:
        fault = "is corrupt" if path.exists() else "is missing"
        cause = "had the wrong checksum" if type(error) is ValueError else "failed"
        raise DataError(
            f"{name} {fault}, and its download {cause} ({type(error).__name__}). "
            f"Save {url} as {path}, or set PROXJAX_DATA to a folder that has it."
        ) from error


def wdbc() -> Rows:
    """scikit-learn's copy, read directly: importing that library takes longer than the training."""
    package: Any = importlib.util.find_spec("sklearn")
    path = Path(package.origin).parent / "datasets/data/breast_cancer.csv"
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    return table[:, :-1], 1 - table[:, -1].astype(int)


def banana() -> Rows:
    return _labelled(_matrix(fetch("banana.mat"), "banana"))


def twonorm() -> Rows:
    return _labelled(_matrix(fetch("twonorm.mat"), "full_set"))


def semeion() -> Rows:
    table = np.loadtxt(fetch("semeion.data"))
    return table[:, :256], table[:, 256:].argmax(axis=1)


def diabetes() -> Rows:
    """The Pima data has been withdrawn from the archives, so it comes from the user's own file."""
    path = folder() / "diabetes.mat"
    try:
        table = _matrix(str(path), "diabetes")
        if table.shape[1] != 10 or set(table[:, 1]) != {0, 1} or not np.isfinite(table).all():
            raise ValueError(f"wrong columns in an array of shape {table.shape}")
    except Exception as error:  # SciPy has many ways to refuse a file
        fault = f"could not be read ({error!r})" if path.exists() else "is missing"
        raise DataError(
            f"diabetes.mat {fault}; proxjax neither ships nor downloads it. Put your copy at "
            f"{path}, with key 'diabetes' and columns: id, label 0/1, 8 features."
        ) from error
    return _labelled(table)


def sinusoid() -> Rows:
    """Our own: two periods of sin x, without noise."""
    x = np.linspace(-2 * np.pi, 2 * np.pi, 1000)
    return x[:, None], np.sin(x)


def _matrix(path: str, key: str) -> np.ndarray:
    from scipy.io import loadmat

    return np.asarray(loadmat(path)[key], float)


def _labelled(table: np.ndarray) -> Rows:
    return table[:, 2:].astype(float), table[:, 1].astype(int)
