from typing import Any


class PyTorchCallback:
    """Hooks into a trial's life. Override the ones that you need."""

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """Run in every new process, before the loaders are built and any state is restored."""

    def on_trial_shutdown(self) -> None:
        """Run when the process is done, also after an exception. Callbacks run in reverse order."""

    def on_training_start(self) -> None:
        """Run in every new process, once its state is restored."""

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        """Run before an epoch's first batch. A resume in mid-epoch does not repeat it."""

    def on_training_epoch_end(self, epoch_idx: int) -> None:
        """Run after an epoch's last batch."""

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]) -> None:
        """Run after training metrics are reported."""

    def on_validation_start(self) -> None:
        """Run before each validation."""

    def on_validation_epoch_start(self) -> None:
        """Run before the first `evaluate_batch` of a validation."""

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        """Run after the last `evaluate_batch`, with each batch's metrics."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        """Receive the reduced metrics before they are reported."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """Run before a restore. Edits to `checkpoint` are what gets loaded."""

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """Run before a save. Edits to `checkpoint` are what gets saved."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """Do as `on_checkpoint_write_end` does, under its older name."""

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """Receive the complete folder, and add files to it if needed. Overriding this makes training wait for saves."""

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        """Run once the checkpoint is recorded. Overriding this makes training wait for saves."""

    def state_dict(self) -> dict[str, Any]:
        """Return what this callback needs after a resume."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
