"""A script's metrics, from inside an attached loop and from outside one. None of it needs torch."""
