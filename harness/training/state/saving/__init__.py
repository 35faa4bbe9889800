"""Takes a state map's checkpoints: when they are due, what they cost, and what to do while the storage is away."""
