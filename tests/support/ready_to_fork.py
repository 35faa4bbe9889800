"""The last import of the process that forks the tests' workers. It does once what each of them would repeat."""

import gc

from harness.config.experiment import ExperimentConfig

ExperimentConfig.model_rebuild()
gc.freeze()  # or each worker's first collection would copy every page
