"""What a trial records beside its events, since it is too much for the database or depends on the machine."""
