"""Which trials an experiment runs, and which go on. All of it follows from the stored records."""
