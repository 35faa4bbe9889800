"""One file for each way of running a trial. `trial_api._backend` has the protocol."""
