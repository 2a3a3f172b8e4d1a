"""Parallel execution: thread pools, resource limits, and task runners for local threads and Dask."""
