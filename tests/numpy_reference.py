"""Reference kernels, decision values and KKT gaps in NumPy. Shares no code with Margrave."""

import numpy as np
from scipy.sparse import issparse


def to_dense(matrix):
    return matrix.toarray() if issparse(matrix) else np.asarray(matrix, float)


def compute_kernel_matrix(kernel, a, b):
    a, b = to_dense(a), to_dense(b)
    if distance := {"rbf": "sqeuclidean", "laplacian": "cityblock"}.get(kernel.name):
        from scipy.spatial.distance import cdist

        return np.exp(-kernel.gamma * cdist(a, b, distance))
    products = a @ b.T
    if kernel.name == "linear":
        return products
    argument = kernel.gamma * products + kernel.coef0
    return np.tanh(argument) if kernel.name == "sigmoid" else argument**kernel.degree


def compute_margins(model, rows):
    rows, support_vectors = (
        (to_dense(matrix) - model.scaler.offset) * model.scaler.scale
        for matrix in (rows, model.support_vectors)
    )
    return (
        compute_kernel_matrix(model.kernel, rows, support_vectors) @ model.alphas.toarray().T + model.biases
    )


def compute_kkt_gap(beta, lower, upper, residuals):
    """Assert `lower <= beta <= upper` and return the KKT gap m(alpha) - M(alpha)."""
    bound_tolerance = 1e-9 * np.minimum(upper - lower, np.abs(beta).max())
    assert (beta >= lower - bound_tolerance).all() and (beta <= upper + bound_tolerance).all()
    up_residuals, low_residuals = (
        residuals[beta < upper - bound_tolerance],
        residuals[beta > lower + bound_tolerance],
    )
    return max(0.0, up_residuals.max(initial=-np.inf) - low_residuals.min(initial=np.inf))


def compute_fit_kkt_gap(fit, rows, targets, weights, *, C=1.0, nu=None, epsilon=0.1):
    """Assert the equality constraints of an unscaled single-subproblem fit and return its KKT gap."""
    model, zeros = fit.model, np.zeros(len(weights))
    beta = zeros.copy()
    beta[fit.support] = model.alphas.toarray()[0]
    outputs, sum_tolerance = (
        compute_margins(model, rows)[:, 0] - model.biases[0],
        1e-9 * np.abs(beta).sum() + 1e-300,
    )
    if model.task == "novelty":
        assert abs(beta.sum() - nu * weights.sum()) <= sum_tolerance
        return compute_kkt_gap(beta, zeros, weights, -outputs)
    assert abs(beta.sum()) <= sum_tolerance
    if model.task == "regress":
        costs, errors = C * weights, targets - outputs
        positive_part, negative_part = (
            (np.maximum(beta, 0), zeros, costs),
            (np.minimum(beta, 0), -costs, zeros),
        )
        if nu is not None:
            assert np.abs(beta).sum() <= nu * costs.sum() + sum_tolerance
            return max(compute_kkt_gap(*positive_part, errors), compute_kkt_gap(*negative_part, errors))
        return compute_kkt_gap(
            *map(np.concatenate, zip(positive_part, negative_part, strict=True)),
            np.r_[errors - epsilon, errors + epsilon],
        )
    positive_mask = targets == 1
    costs = C * weights if nu is None else weights * np.abs(beta).sum() / (nu * weights.sum())
    lower, upper = np.where(positive_mask, 0, -costs), np.where(positive_mask, costs, 0)
    if nu is None:
        return compute_kkt_gap(beta, lower, upper, np.where(positive_mask, 1, -1) - outputs)
    return max(
        compute_kkt_gap(beta[class_mask], lower[class_mask], upper[class_mask], -outputs[class_mask])
        for class_mask in (positive_mask, ~positive_mask)
    )
