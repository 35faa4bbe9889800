"""Where attempts run. An executor is a folder with a subclass of `base.Executor`, listed in `registry`."""
