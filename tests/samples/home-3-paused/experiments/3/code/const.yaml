entrypoint: dyadic:Dyadic
hyperparameters: {global_batch_size: 2, scale: 1}
searcher: {name: single, metric: loss, max_length: {batches: 8}}
scheduling_unit: 2
reproducibility: {experiment_seed: 1}
