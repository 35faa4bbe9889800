"""A job's own process, which makes one attempt after another, and the files through which the scheduler follows it."""
