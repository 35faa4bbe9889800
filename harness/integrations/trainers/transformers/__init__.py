"""The attachment to the `Trainer` of transformers and its subclasses."""
