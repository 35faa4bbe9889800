"""`harness trial fork`: a new experiment that branches off a trial."""
