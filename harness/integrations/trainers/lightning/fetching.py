"""Puts our loaders behind Lightning's fetcher, and saves where that stands."""

from collections.abc import Iterator
from typing import Any

from harness.checkpoint.restore.report import RestoreReport
from harness.checkpoint.state.part import Apply, Part
from harness.integrations.attachment.data.resumable_loader import ResumableLoader


class LoaderStandIn:
    """Stands for one of the script's loaders inside Lightning's `CombinedLoader`."""

    def __init__(self, loader: ResumableLoader, is_waiting: bool) -> None:
        self.resumable = loader
        self.is_waiting = is_waiting  # Until its position is restored, it gives no batch that could be prefetched.
        self.goes_on = False  # whether the next `iter` continues the pass, and does not begin one
        self._has_begun = False
        self._iterator = None  # Lightning shuts this down.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.resumable.source, name)

    def __len__(self) -> int:
        return len(self.resumable.source)

    def __iter__(self) -> Iterator[Any]:
        if self.is_waiting:
            return iter(())
        loader = self.resumable
        is_untouched = self._has_begun and not (loader.position or loader.is_drained)  # Lightning may ask twice.
        if not (self.goes_on or is_untouched):
            loader.begin_pass()
        self.goes_on, self._has_begun = False, True
        return loader


class FetcherState(Part):
    """The fetcher's count, and the batch that it has read ahead from a loader of no length to learn where that ends."""

    per_rank = is_bookkeeping = True

    def __init__(self, fit_loop: Any) -> None:
        self._fit_loop = fit_loop
        self._saved: dict[str, Any] = {}

    def capture(self) -> dict[str, Any]:
        fetcher = self._fit_loop._data_fetcher
        own, of_the_mode = vars(fetcher), vars(fetcher.combined_loader._iterator)
        return {
            "fetcher": {name: own[name] for name in ("fetched", "done", "batches") if name in own},
            "mode": {name: of_the_mode[name] for name in ("_idx", "_consumed") if name in of_the_mode},
        }

    def match(self, name: str, saved: Any, report: RestoreReport) -> Apply:
        return lambda: self._saved.update(saved)

    def go_on(self, stand_ins: list[LoaderStandIn], position: int | None) -> None:
        """Have the fetcher go on from the restored loaders. A `position` replaces the saved count."""
        fetcher = self._fit_loop._data_fetcher
        for stand_in in stand_ins:
            stand_in.is_waiting, stand_in.goes_on = False, True
        fetcher.iterator = iter(fetcher.combined_loader)
        vars(fetcher).update(self._saved["fetcher"] if position is None else {"fetched": position, "done": False})
        vars(fetcher.combined_loader._iterator).update(self._saved["mode"])
