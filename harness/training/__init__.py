"""Inside a worker: the controller that trains, validates and checkpoints one trial."""
