"""Kernel expansions evaluated at new rows, for scoring."""
