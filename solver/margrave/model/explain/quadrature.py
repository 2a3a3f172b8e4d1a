"""Gauss-Legendre rules on [0, 1], and the node count needed to integrate a product of linear factors.

The integrand is (a_j - b_j) prod_{k != j} (t a_k + (1 - t) b_k), of degree below d, so d / 2 nodes are exact.
Far fewer reach rounding error. Let P = prod max(a_k, b_k), and let the variation V be at least
sum |a_k - b_k| / max(a_k, b_k). On the Bernstein ellipse of parameter rho the integrand is at most
M = P exp(V (rho + 1 / rho - 2) / 4), so its Chebyshev coefficient m is at most 2 M rho^-m. An n-node rule has
an error only in the even terms of degree 2n and above, of at most 4/3 of each coefficient:

    error <= 8/3 M rho^-2n / (1 - rho^-2),    for any rho > 1.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from margrave.arrays import Floats, Indices
from margrave.jit.compiler import jit_inline

LOG2_TOLERANCE = -50.0  # absolute, per kernel term; kernel values are at most 1
_TABLE_RESOLUTION = 8  # error table rows per unit of sqrt(V)


class QuadratureRules(NamedTuple):
    """Concatenated rules of ascending size. Each stores half of its nodes t; the others are 1 - t."""

    starts: Indices
    nodes: Floats
    weights: Floats
    log2_errors: Floats  # shape (variation steps, rules), for P = 1


def compute_log2_error_bound(variation: Floats, node_count: int) -> Floats:
    rho = (4 * node_count + np.hypot(4 * node_count, variation)) / variation  # minimizes M rho^-2n
    log_error = (
        variation * (rho + 1 / rho - 2) / 4 - 2 * node_count * np.log(rho) + np.log(8 / 3 / (1 - rho**-2))
    )
    return log_error / math.log(2)


def get_quadrature_rules(factor_count: int) -> QuadratureRules:
    """Return rules for any product of `factor_count` factors. Smaller tables are prefixes of larger ones."""
    return _build_rules(1 << max(factor_count, 32).bit_length())


@cache
def _build_rules(factor_count: int) -> QuadratureRules:
    from scipy.special import roots_legendre  # imported lazily: scoring does not need it

    variations = np.square(np.arange(1, _TABLE_RESOLUTION * math.sqrt(factor_count) + 2) / _TABLE_RESOLUTION)
    node_counts = [2]
    while compute_log2_error_bound(variations, node_counts[-1]).max() > LOG2_TOLERANCE:
        node_counts.append(node_counts[-1] + 2 * max(1, node_counts[-1] // 8))
    nodes, weights = np.hstack(
        [np.array(roots_legendre(node_count))[:, : node_count // 2] for node_count in node_counts]
    )
    log2_errors = np.column_stack(
        [compute_log2_error_bound(variations, node_count) for node_count in node_counts]
    )
    return QuadratureRules(np.cumsum([0, *node_counts]) // 2, (nodes + 1) / 2, weights / 2, log2_errors)


@jit_inline
def select_rule(rules: QuadratureRules, factor_count: int, variation: float, log2_max_product: float) -> int:
    """Return the index of the smallest rule that meets LOG2_TOLERANCE or is exact for `factor_count`."""
    log2_errors, rule_index = rules.log2_errors[int(_TABLE_RESOLUTION * math.sqrt(variation))], 0
    while (
        log2_errors[rule_index] + log2_max_product > LOG2_TOLERANCE
        and 4 * (rules.starts[rule_index + 1] - rules.starts[rule_index]) < factor_count
    ):
        rule_index += 1
    return rule_index
