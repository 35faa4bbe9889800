"""A trial's state as a map of named parts, each of which can be captured, matched with a saved one, and restored."""
