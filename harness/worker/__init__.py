"""The processes of one attempt at a trial: they run its class or command, watch its ranks and report the outcome."""
