# yaml-language-server: $schema=../../schemas/experiment.schema.json
name: digits_apex
entrypoint: variants:ApexDigitsTrial
hyperparameters:
  global_batch_size: 32
  lr: 3e-3
  width: 32
  dropout: 0.25
  opt_level: O2
searcher:
  name: single
  metric: accuracy
  smaller_is_better: false
  max_length:
    epochs: 30
min_validation_period:
  epochs: 2
scheduling_unit: 45
reproducibility:
  experiment_seed: 1
