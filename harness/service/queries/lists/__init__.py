"""Lists that are sorted, searched and read a page at a time."""
