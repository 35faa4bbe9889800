"""Boxes within a tensor: where two meet, and whether several make up the whole."""

import itertools
import math
from collections.abc import Sequence

Box = tuple[Sequence[int], Sequence[int]]  # offsets and sizes


def overlap(one: Box, other: Box) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """Return the elements that both boxes have, as an index into each."""
    spans = [(max(a, b), min(a + n, b + m)) for a, n, b, m in zip(*one, *other, strict=True)]
    if any(start >= stop for start, stop in spans):
        return None

    def within(corner: Sequence[int]) -> tuple[slice, ...]:
        return tuple(slice(start - at, stop - at) for (start, stop), at in zip(spans, corner, strict=True))

    return within(one[0]), within(other[0])


def tiles(shape: Sequence[int], boxes: Sequence[Box]) -> bool:
    """Return whether the boxes cover every element of `shape` exactly once."""
    for offsets, sizes in boxes:
        if not len(offsets) == len(sizes) == len(shape):
            return False
        spans = zip(offsets, sizes, shape, strict=True)
        if not all(0 <= start <= start + size <= whole for start, size, whole in spans):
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
