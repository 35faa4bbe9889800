# yaml-language-server: $schema=../../schemas/experiment.schema.json
name: lora_search
entrypoint: python train.py --lr {{lr}} --rank {{rank}}
hyperparameters:
  lr: {type: log, base: 10, minval: -5, maxval: -2}
  rank: {type: categorical, vals: [4, 8, 16]}
searcher:
  name: async_halving
  metric: eval_loss
  max_trials: 6
  max_length: {batches: 60}
  num_rungs: 2
  divisor: 3
reproducibility:
  experiment_seed: 1
