# yaml-language-server: $schema=../../schemas/experiment.schema.json
name: digits_adaptive
entrypoint: model_def:DigitsTrial
hyperparameters:
  global_batch_size: 32
  lr: {type: log, base: 10, minval: -4.5, maxval: -1}
  width: {type: int, minval: 4, maxval: 32}
  dropout: {type: double, minval: 0, maxval: 0.7}
searcher:
  name: adaptive_asha
  metric: accuracy
  smaller_is_better: false
  max_trials: 32
  max_length:
    batches: 480
  mode: aggressive
scheduling_unit: 30
reproducibility:
  experiment_seed: 1
