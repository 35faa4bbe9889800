"""What passes between a trial's processes and the one that watches them: signals, heartbeats and endings."""
