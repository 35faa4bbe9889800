import enum
from typing import Any


def _enum(name: str, prefix: str, members: str) -> Any:
    return enum.Enum(name, {member: prefix + member for member in members.split()}, module=__name__)


_STOPPING = "STOPPING_COMPLETED STOPPING_CANCELED STOPPING_KILLED STOPPING_ERROR"
_OF_BOTH = f"ACTIVE QUEUED PULLING STARTING RUNNING PAUSED {_STOPPING} COMPLETED CANCELED ERROR"
_VALIDATIONS = "BEST_VALIDATION_METRIC LATEST_VALIDATION_METRIC"

ExperimentState = _enum("ExperimentState", "STATE_", f"{_OF_BOTH} DELETING DELETED DELETE_FAILED")
TrialState = _enum("TrialState", "STATE_", _OF_BOTH)
CheckpointState = _enum("CheckpointState", "STATE_", "ACTIVE COMPLETED ERROR DELETED PARTIALLY_DELETED")
ExperimentSortBy = _enum("ExperimentSortBy", "SORT_BY_", "ID NAME DESCRIPTION START_TIME END_TIME STATE PROGRESS")
TrialSortBy = _enum("TrialSortBy", "SORT_BY_", f"ID START_TIME STATE {_VALIDATIONS} BATCHES_PROCESSED RESTARTS")
CheckpointSortBy = _enum("CheckpointSortBy", "SORT_BY_", "UUID TRIAL_ID BATCH_NUMBER END_TIME STATE SEARCHER_METRIC")


class OrderBy(enum.Enum):
    ASCENDING = ASC = "ORDER_BY_ASC"
    DESCENDING = DESC = "ORDER_BY_DESC"


class DownloadMode(enum.Enum):
    DIRECT = "direct"
    MASTER = "master"
    AUTO = "auto"


def state_of(kind: Any, shown: str) -> Any:
    return kind["RUNNING" if shown == "STOPPING_PAUSED" else shown]
