entrypoint: dyadic:Dyadic
hyperparameters: {global_batch_size: 2, scale: {type: int, minval: 1, maxval: 4}}
searcher: {name: async_halving, metric: loss, max_length: {batches: 8}, num_rungs: 2, divisor: 2, max_trials: 4, max_concurrent_trials: 1}
scheduling_unit: 2
reproducibility: {experiment_seed: 2}
