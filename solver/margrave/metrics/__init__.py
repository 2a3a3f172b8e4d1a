"""Score formulas, their baselines and standard errors, and named scorers."""
