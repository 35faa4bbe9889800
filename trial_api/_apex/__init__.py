"""The implementation of `context.configure_apex_amp`: on `apex.amp` where that runs, and elsewhere on torch."""
