"""Whether shards make up a whole tensor."""

import itertools
import math
from collections.abc import Sequence

Box = tuple[Sequence[int], Sequence[int]]  # offsets and sizes


def tiles(shape: Sequence[int], boxes: Sequence[Box]) -> bool:
    """Whether the boxes cover every element of `shape` exactly once."""
    for offsets, sizes in boxes:
        if not len(offsets) == len(sizes) == len(shape):
            return False
        if not all(
            0 <= start <= start + size <= whole for start, size, whole in zip(offsets, sizes, shape, strict=True)
        ):
            return False
    if sum(math.prod(sizes) for _, sizes in boxes) != math.prod(shape):
        return False
    # With the right volume, a gap means an overlap. Sorted, a box can meet only those that start before it ends.
    ordered = sorted((tuple(offsets), tuple(sizes)) for offsets, sizes in boxes if sizes and 0 not in sizes)
    for index, (offsets, sizes) in enumerate(ordered):
        for other in itertools.islice(ordered, index + 1, None):
            if other[0][0] >= offsets[0] + sizes[0]:
                break
            if all(a < b + m and b < a + n for a, n, b, m in zip(offsets, sizes, *other, strict=True)):
                return False
    return True
