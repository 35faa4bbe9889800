"""Which hyperparameters mattered in a search, by Optuna's PED-ANOVA."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from harness.config.problems import dotted
from harness.config.sections.hyperparameters import ranges

# With Optuna's own tenth, or with fewer samples, a small search often credits a hyperparameter that has no effect.
_BEST_SHARE = 1 / 3
FEWEST_SAMPLES = 12


def importance(section: Mapping[str, Any], results: Sequence[tuple[dict[str, Any], float]]) -> dict[str, float]:
    """Return each range's share in telling the best third of the samples from the rest, largest first."""
    import optuna

    from harness.policy.search.optuna_space import name_of, trials_of

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # Optuna 4 calls the evaluator experimental.
            (study := optuna.create_study()).add_trials(trials_of(section, results))
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_BEST_SHARE)
            shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    finally:
        optuna.logging.set_verbosity(verbosity)
    names = {name_of(path): dotted(path) for path in ranges(section)}
    return {names[name]: float(share) for name, share in shares.items()}
