"""What runs inside users' scripts: `Loop`, attached trainers, `report`, our Trainer, `load_trial` and the Core API."""
