"""Our own checkpoint format: the manifest, the encoding of values, the tensor files and their checksums."""
