"""The kernel matrix among training rows, for fitting."""
