"""Tells what a config would do, and leaves nothing behind: `check`, `--test` and `preview-search`."""
