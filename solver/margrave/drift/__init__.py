"""Training distributions, and the drift of scored rows from them."""
