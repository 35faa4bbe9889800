"""What differs between two experiments, and between any number of trials."""
