"""Derives independent seeds from one."""

import xxhash


def derive_seed(*labels: int | str) -> int:
    """Return a 64-bit seed that depends on the labels alone. Stored trials rely on it never changing."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, labels)).encode())
