"""One reader for each layout of checkpoint."""
