"""Concentric rings: separable by a small reduced set, but not linearly."""

import numpy as np

CLASSES = np.array(["inner", "middle", "outer"])


def make_rings(row_count, seed=0, class_count=2, noise=0.15):
    """Return rows, their noisy distances from the origin, and ring labels. The classes are balanced."""
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(row_count, 3))
    radius = np.hypot(rows[:, 0], rows[:, 1]) + noise * rng.normal(size=row_count)
    edges = np.sqrt(-2 * np.log(1 - np.arange(1, class_count) / class_count))
    return rows, radius, CLASSES[np.searchsorted(edges, radius)]
