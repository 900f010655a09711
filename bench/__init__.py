"""Timings of jaxrl beside its baselines. Run `python -m bench --help`."""
