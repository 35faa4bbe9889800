"""`harness.Loop`: an exact resume for a training loop that the script has written itself."""
