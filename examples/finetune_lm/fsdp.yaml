# yaml-language-server: $schema=../../schemas/experiment.schema.json
name: finetune_lm
entrypoint: model_def:LanguageModelTrial
data:
  text: alice.txt
  held_out: 16  # sequences, from the end of the text
hyperparameters:
  model: distilbert/distilgpt2
  # Without dropout, the curve is the same on any number of ranks.
  model_options: {attn_pdrop: 0, embd_pdrop: 0, resid_pdrop: 0}
  global_batch_size: 4
  sequence_length: 64
  lr: 1e-4
  warm_up: 4
searcher:
  name: single
  metric: perplexity
  max_length:
    batches: 40
resources:
  slots_per_trial: 2
runtime:
  backend: fsdp
scheduling_unit: 2
min_checkpoint_period:
  batches: 10
perform_initial_validation: true
checkpoint_policy: none
reproducibility:
  experiment_seed: 1
