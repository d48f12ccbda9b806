"""Compare optimizers by test score and cost: `python -m benchmarks.quality --help`."""
