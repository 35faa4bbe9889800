"""From encoded state to a committed folder."""
