"""A process's place among a trial's ranks, and collectives of picklable objects. This class is the only rank."""

from typing import TypeVar

_Value = TypeVar("_Value")


class Ranks:
    rank = local_rank = cross_rank = 0
    size = local_size = cross_size = 1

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

    # All ranks are on one machine.

    def gather_local(self, stuff: _Value) -> list[_Value] | None:
        return self.gather(stuff)

    def allgather_local(self, stuff: _Value) -> list[_Value]:
        return self.allgather(stuff)

    def broadcast_local(self, stuff: _Value) -> _Value:
        return self.broadcast(stuff)
