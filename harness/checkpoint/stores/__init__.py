"""Where checkpoints are kept: in a local folder, or on an object store."""
