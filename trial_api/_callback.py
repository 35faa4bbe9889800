from typing import Any


class PyTorchCallback:
    """Hooks into a trial's life. Override the ones that you need."""

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """In every new process, before the loaders are built and any state is restored."""

    def on_trial_shutdown(self) -> None:
        """When the process is done, also after an exception. Callbacks run in reverse order."""

    def on_training_start(self) -> None:
        """In every new process, once its state is restored."""

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        """Before an epoch's first batch. A resume in mid-epoch does not repeat it."""

    def on_training_epoch_end(self, epoch_idx: int) -> None:
        """After an epoch's last batch."""

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]) -> None:
        """After training metrics are reported."""

    def on_validation_start(self) -> None:
        """Before each validation."""

    def on_validation_epoch_start(self) -> None:
        """Before the first `evaluate_batch` of a validation."""

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        """After the last `evaluate_batch`, with each batch's metrics."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        """With the reduced metrics, before they are reported."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """Before a restore. Edits to `checkpoint` are what gets loaded."""

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """Before a save. Edits to `checkpoint` are what gets saved."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """The older name of `on_checkpoint_write_end`."""

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """With the complete folder, which may be added to. Overriding this makes training wait for saves."""

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        """Once the checkpoint is recorded. Overriding this makes training wait for saves."""

    def state_dict(self) -> dict[str, Any]:
        """What this callback needs after a resume."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
