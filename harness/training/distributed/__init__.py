"""Several processes as one trial: starting them, connecting them, and ending them together."""
