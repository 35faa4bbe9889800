from trial_api.samplers import *  # noqa: F403
