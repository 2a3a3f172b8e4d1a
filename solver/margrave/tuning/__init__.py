"""Cross-validated hyperparameter search, on local threads or a Dask cluster."""
