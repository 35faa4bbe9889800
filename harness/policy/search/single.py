"""One sample of the hyperparameters, with no search."""

from harness.policy.search.base import SearchMethod


class SingleTrial(SearchMethod):
    draws_samples = False
