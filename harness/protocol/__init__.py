"""All that passes between the scheduler and a worker: the files in one attempt's folder. Imports no torch."""
