"""Hyperparameter searches. A method is one file with a subclass of `base.SearchMethod`, listed in `methods`."""
