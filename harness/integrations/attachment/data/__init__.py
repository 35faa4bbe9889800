"""A script's training loaders, in a form that resumes exactly."""
