"""What runs inside users' scripts: `harness.init`, the Trainer, `load_trial`, and Determined's Core API."""
