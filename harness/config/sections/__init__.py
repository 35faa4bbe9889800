"""The models of the experiment file's larger sections, and the types that they share."""
