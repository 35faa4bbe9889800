"""What a running trial tells the scheduler and the user: events, metrics, rungs and failures."""
