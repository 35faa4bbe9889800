"""The files that pass between the scheduler and a worker: the spec one way, and the events the other."""
