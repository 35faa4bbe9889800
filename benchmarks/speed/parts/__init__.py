"""One file for each part of the benchmark. Its `rows` runs the programs, and makes ratios of what they noted."""
