"""Fit the feature scaler to the training rows: column statistics, outlier exclusion and scaling rules."""
