"""The scheduler's part in a search: it reads the history, draws samples, and carries out the policy's decisions."""
