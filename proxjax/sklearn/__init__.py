"""scikit-learn estimators that need no tuning."""

from proxjax.sklearn.classifier import ProxLearnClassifier
from proxjax.sklearn.regressor import ProxLearnRegressor

__all__ = ["ProxLearnClassifier", "ProxLearnRegressor"]

# The name that pickles hold.
ProxLearnClassifier.__module__ = ProxLearnRegressor.__module__ = __name__
