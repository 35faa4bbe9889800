"""An experiment's code: the folder that is submitted, its snapshot, what may leave the home, and later edits."""
