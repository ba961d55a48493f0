"""Turn a table, as users hold it, into a matrix of numbers."""

import numbers
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.impute import MissingIndicator
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import check_array

from proxjax._internal import limits

MISSING_TEXT = frozenset({"", "?", "-", "na", "n/a", "nan", "none", "null"})
LEAST_CATEGORY_ROWS, MAX_CATEGORIES = 3, 256  # rarer categories share one column
COPIES = 4  # of the matrix in float64, that scaling it holds at once


class Columns:
    """Numeric columns in their order, with NaN where missing; then one column for each that had
    missing values; then the one-hot columns of text and categories."""

    def __init__(self, X: Any) -> None:
        cells = _cells(X)
        self.text = [j for j, column in enumerate(cells or ()) if column.is_text()]
        values, labels = self._split(X, cells)
        self.indicator = MissingIndicator(error_on_new=False).fit(values) if values.size else None
        self.one_hot = None
        if self.text:
            self.one_hot = OneHotEncoder(
                handle_unknown="ignore",
                min_frequency=LEAST_CATEGORY_ROWS,
                max_categories=MAX_CATEGORIES,
                dtype=np.float32,
            ).fit(labels)

    def encode(self, X: Any) -> np.ndarray:
        values, labels = self._split(X, _cells(X))
        parts = [values]
        if self.indicator is not None and len(self.indicator.features_):
            parts.append(self.indicator.transform(values))
        if self.one_hot is not None:
            parts.append(_dense(self.one_hot.transform(labels)))
        return np.hstack(parts) if parts[1:] else values

    def _split(self, X: Any, cells: "list[Column] | None") -> tuple[np.ndarray, Any]:
        if cells is None:
            values = numeric(X)
            cells = [Column(j, a, False) for j, a in enumerate(values.T)] if self.text else None
            if cells is None:
                return values, None
        plain = [column.numbers() for j, column in enumerate(cells) if j not in self.text]
        values = numeric(np.column_stack(plain)) if plain else np.empty((len(cells[0].values), 0))
        return values, np.column_stack(
            [cells[j].labels() for j in self.text]
        ) if self.text else None


def numeric(X: Any) -> np.ndarray:
    options = {"accept_sparse": "csr", "dtype": np.float64, "ensure_all_finite": "allow-nan"}
    return _dense(check_array(X, input_name="X", **options))


def _dense(matrix: Any) -> np.ndarray:
    size = COPIES * 8 * matrix.shape[0] * matrix.shape[1]
    limits.require_memory(
        {"X has too many rows and columns, as a dense matrix": size}, on_host=True
    )
    return matrix.toarray() if sparse.issparse(matrix) else matrix


class Column:
    """One column, as floats or as objects with None where missing."""

    def __init__(self, name: Any, values: np.ndarray, categorical: bool) -> None:
        self.name, self.values, self.categorical = name, values, categorical
        if values.dtype.kind not in "biuf" and not categorical:
            for kind in set(map(type, values)):
                if not issubclass(kind, str | numbers.Number | np.bool_ | None) or kind in (
                    complex,
                ):
                    raise TypeError(
                        f"column {name!r} of X holds {kind.__name__} values, but each argument "
                        "must be a string or a real number; convert it, or drop it"
                    )

    def is_text(self) -> bool:
        try:
            self.numbers()
        except ValueError:
            return True
        return self.categorical

    def numbers(self) -> np.ndarray:
        if self.values.dtype.kind in "biuf":
            return self.values.astype(float)
        try:
            return np.array([np.nan if _is_missing(v) else float(v) for v in self.values])
        except (TypeError, ValueError) as error:
            raise ValueError(f"column {self.name!r} of X must hold numbers: {error}") from None

    def labels(self) -> np.ndarray:
        return np.array([_label(value) for value in self.values.tolist()], object)


def _is_missing(value: Any) -> bool:
    return value is None or isinstance(value, str) and value.strip().lower() in MISSING_TEXT


def _label(value: Any) -> str:
    """One spelling for 1 and 1.0, since a missing value turns a column of integers into floats."""
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _cells(X: Any) -> list[Column] | None:
    """The columns of a table that is not simply numeric."""
    if hasattr(X, "iloc") and X.ndim == 2:
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in X.dtypes):
            return None
        return [_from_series(name, series) for name, series in X.items()] if len(X) else None
    if sparse.issparse(X) or (array := np.asarray(X)).dtype.kind not in "OUMm":
        return None
    if array.ndim != 2 or not array.size:
        return None
    names = getattr(X, "columns", range(array.shape[1]))
    if array.dtype.kind == "U":  # from lists that mix numbers and text
        array = np.asarray(X, object)
    return [Column(name, values, False) for name, values in zip(names, array.T, strict=True)]


def _from_series(name: Any, series: Any) -> Column:
    if series.dtype.kind in "biuf":
        return Column(name, series.to_numpy(float, na_value=np.nan), False)
    values: Any = np.where(series.isna(), None, series.astype(object))
    return Column(name, values, series.dtype.name == "category")
