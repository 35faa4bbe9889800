entrypoint: sample:Sample
searcher: {name: single, metric: loss, max_length: {batches: 5}}
scheduling_unit: 4
optimizations: {aggregation_frequency: 2}
reproducibility: {experiment_seed: 7}
