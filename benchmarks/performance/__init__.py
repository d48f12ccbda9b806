"""Time and memory benchmarks. Each of `local_model`, `overhead` and `routing` runs with `python -m`."""
