"""Reduced-set models: approximate all support vectors by a few freely optimized vectors."""
