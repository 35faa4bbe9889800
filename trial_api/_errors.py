class InvalidHP(Exception):
    """Raise this to reject the trial's hyperparameters. The trial ends and is not restarted."""

    def __init__(self, msg: str = "the trial rejected its hyperparameters") -> None:
        super().__init__(msg)


class TrialError(ValueError):
    """The trial uses the API in a way that cannot work, so it is not restarted."""
