"""Train a Model from a Dataset: preprocessing, subproblem decomposition, solving and calibration."""
