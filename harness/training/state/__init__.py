"""Saving and restoring. Any loop that has a state map can use all but `trial_*` and `unsaved_state`."""
