"""Pairs the parts of a checkpoint from elsewhere with the live objects, and gives them the live names."""
