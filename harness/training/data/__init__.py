"""From a trial's loaders to batches that a resume can pick up exactly."""
