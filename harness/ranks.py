"""A process's place among a trial's ranks, and collectives of picklable objects."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")
# torchrun's names, which libraries read.
_VARIABLES = {
    "rank": "RANK",
    "size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "local_size": "LOCAL_WORLD_SIZE",
    "cross_rank": "GROUP_RANK",
    "cross_size": "GROUP_WORLD_SIZE",
}


@dataclass(frozen=True)
class RankInfo:
    """A process's rank among all ranks, within its machine (`local`), and its machine's among machines (`cross`)."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    cross_rank: int = 0
    cross_size: int = 1

    @classmethod
    def of(cls, holder: Any) -> Self:
        return cls(**{name: getattr(holder, name) for name in _VARIABLES})

    @classmethod
    def from_environment(cls) -> Self:
        given = {name: int(os.environ[key]) for name, key in _VARIABLES.items() if os.environ.get(key, "").isdecimal()}
        rank, size = given.get("rank", 0), given.get("size", 1)
        return cls(**{"local_rank": rank, "local_size": size} | given)

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLES[name]: str(value) for name, value in dataclasses.asdict(self).items()}


def without_rank_variables(environment: dict[str, str]) -> dict[str, str]:
    """Remove the rank variables from a new trial's environment, since its submitter may itself be a rank."""
    return {key: value for key, value in environment.items() if key not in _VARIABLES.values()}


class Ranks:
    """The collectives of a single process. Subclasses override `gather`, `allgather` and `broadcast` for several."""

    def __init__(self, place: RankInfo | None = None) -> None:
        place = place or RankInfo()
        self.rank, self.local_rank, self.cross_rank = place.rank, place.local_rank, place.cross_rank
        self.size, self.local_size, self.cross_size = place.size, place.local_size, place.cross_size

    def get_rank(self) -> int:
        return self.rank

    def get_size(self) -> int:
        return self.size

    def get_local_rank(self) -> int:
        return self.local_rank

    def get_num_agents(self) -> int:
        return self.cross_size

    def gather(self, stuff: _Value, to: int = 0) -> list[_Value] | None:
        return [stuff]

    def allgather(self, stuff: _Value) -> list[_Value]:
        return [stuff]

    def broadcast(self, stuff: _Value) -> _Value:
        return stuff

    # Every rank must call the local collectives, and gets the values of the ranks on its own machine.

    def gather_local(self, stuff: _Value) -> list[_Value] | None:
        gathered = self.allgather_local(stuff)
        return None if self.local_rank else gathered

    def allgather_local(self, stuff: _Value) -> list[_Value]:
        return [value for machine, value in self.allgather((self.cross_rank, stuff)) if machine == self.cross_rank]

    def broadcast_local(self, stuff: Any = None) -> Any:
        return self.allgather_local(None if self.local_rank else stuff)[0]


def combined(ranks: Ranks, value: _Value, combine: Callable[[list[_Value]], _Result]) -> _Result:
    """Return on every rank what rank 0 makes of all their values. Unlike `allgather`, this scales for the others."""
    values = ranks.gather(value)
    result: Any = None if values is None else combine(values)
    return cast("_Result", ranks.broadcast(result))


def first_of(ranks: Ranks, value: _Value | None) -> _Value | None:
    """Return on every rank the value of the lowest rank that has one, such as an error."""
    return combined(ranks, value, lambda values: next((each for each in values if each is not None), None))
