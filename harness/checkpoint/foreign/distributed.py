"""One `torch.distributed.checkpoint` folder that holds everything, as torch_xla's CheckpointManager writes."""

from harness.checkpoint.foreign.by_shape import sort_by_shape
from harness.checkpoint.foreign.file_readers.dcp_folder import METADATA_FILE, read_dcp_folder
from harness.checkpoint.foreign.source import Source
from harness.checkpoint.format.saved_state import SavedPosition, SavedState


def detect(source: Source) -> bool:
    # Shards without their index are a save that never finished, and reading says so.
    return source.path.is_dir() and (source.first_of(METADATA_FILE) is not None or any(source.path.glob("*.distcp")))


def read(source: Source) -> SavedState:
    is_xla = source.first_of(".manager_metadata") is not None
    saved = SavedState(source.path, "torch_xla" if is_xla else "torch.distributed.checkpoint")
    sort_by_shape(saved, read_dcp_folder(source.path, source.trust_pickle), METADATA_FILE)
    if is_xla and saved.position is None and source.path.name.isdecimal():
        saved.position = SavedPosition(int(source.path.name), "the folder's name", counts_steps=True)
    return saved
