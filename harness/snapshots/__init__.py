"""An experiment's code: the submitted folder, its snapshot, what may leave the home, and trials' working folders."""
