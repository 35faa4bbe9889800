"""A dict that someone gave to `torch.save`, or a bare file of weights."""

from harness.checkpoint.foreign.by_shape import sort_by_shape
from harness.checkpoint.foreign.source import Source
from harness.checkpoint.format.saved_state import SavedState


def detect(source: Source) -> bool:
    return source.state_file is not None


def read(source: Source) -> SavedState:
    assert source.state_file is not None
    is_safetensors = ".safetensors" in source.state_file.suffixes
    saved = SavedState(source.state_file, "safetensors" if is_safetensors else "torch.save")
    sort_by_shape(saved, source.state, source.state_file.name)
    return saved
