# yaml-language-server: $schema=../../schemas/experiment.schema.json
name: lightning_digits_search
entrypoint: python train.py --lr {{lr}} --width {{width}}
hyperparameters:
  lr: {type: log, base: 10, minval: -4.5, maxval: -1}
  width: {type: int, minval: 16, maxval: 256}
searcher:
  name: async_halving
  metric: val_loss
  max_trials: 9
  max_length: {epochs: 27}
  num_rungs: 3
  divisor: 3
reproducibility:
  experiment_seed: 1
