"""Conversion of fitted scikit-learn and LIBSVM models to Margrave models with the same decision function."""
