"""For scripts that are their own entrypoint: the Trainer, and in `core/` the services for a loop of one's own."""
