"""What the `harness checkpoint` commands do to a checkpoint of any layout, without a trial."""
