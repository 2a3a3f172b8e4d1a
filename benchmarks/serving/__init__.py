"""Compare Margrave's service with peer servers. `python -m benchmarks.serving --help` lists the options."""
