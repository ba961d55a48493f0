"""A network for an ordinary table, which the estimators and the default recipes share."""
