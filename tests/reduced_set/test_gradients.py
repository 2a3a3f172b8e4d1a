"""Compare reduced-set gradients and validation scores with NumPy and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn import metrics

import margrave
from margrave.dataset.sampling import shuffle_stratified
from margrave.model import Kernel
from margrave.reduced_set.expansion import KernelBasis, ReducedSet
from margrave.reduced_set.labeled_rows import LabeledRows
from margrave.reduced_set.losses import Examples, Loss
from margrave.reduced_set.validation import Validator
from numpy_reference import compute_kernel_matrix
from ring_data import make_rings


@settings(max_examples=25)
@given(
    kernel_name=st.sampled_from(["rbf", "laplacian"]),
    is_dense=st.booleans(),
    loss_case=st.sampled_from([(Loss.HUBER, 1), (Loss.RELATIVE, 1), (Loss.LOGISTIC, 1), (Loss.LOGISTIC, 4)]),
    vector_count=st.sampled_from([1, 5, 70]),
    column_count=st.sampled_from([1, 4, 50]),
)
def test_gradient_matches_finite_differences(kernel_name, is_dense, loss_case, vector_count, column_count):
    (loss, output_count), rng = loss_case, np.random.default_rng(vector_count + column_count)
    rows = rng.normal(size=(130, column_count)) * (rng.random((130, column_count)) < 0.6)
    targets = rng.dirichlet(np.ones(max(output_count, 2)), 130)[:, :output_count].astype(np.float32)
    examples = Examples(rows if is_dense else csr_array(rows), targets, rng.random(130, np.float32))
    shapes = (vector_count, column_count), (vector_count, output_count), (output_count,), (column_count,)
    parameters = ReducedSet(*(rng.standard_normal(shape, np.float32) for shape in shapes))
    parameters.log_scales[:] = parameters.log_scales / 4 - np.log(column_count) / (
        2 if kernel_name == "rbf" else 1
    )

    def compute_total_loss(perturbed):
        scales = np.exp(perturbed.log_scales)
        values = compute_kernel_matrix(Kernel(kernel_name), rows * scales, perturbed.positions * scales)
        return loss.compute_mean(values @ perturbed.alphas + perturbed.biases, examples) * float(
            examples.weights.sum()
        )

    gradient = KernelBasis(
        Kernel(kernel_name), parameters.positions, parameters.log_scales, is_dense
    ).compute_gradient(parameters, loss, examples)
    for index, component_gradient in enumerate(gradient):
        direction = ReducedSet(
            *(
                rng.normal(size=shape) * (component_index == index)
                for component_index, shape in enumerate(shapes)
            )
        )
        expected = (
            compute_total_loss(parameters.add(direction, 1e-7))
            - compute_total_loss(parameters.add(direction, -1e-7))
        ) / 2e-7
        assert (component_gradient * direction[index]).sum() == pytest.approx(
            expected, abs=1e-3 * float(np.linalg.norm(component_gradient)) + 1e-5
        )


@pytest.mark.parametrize("metric", ["accuracy", "roc_auc", "balanced_accuracy", "r2"])
def test_validation_scores_match_sklearn(metric):
    rows, radius, _ = make_rings(900, noise=0.4)
    edges = {"accuracy": [1.2], "roc_auc": [2], "balanced_accuracy": [1.5, 2.2]}
    y_true = np.searchsorted(edges[metric], radius) if metric in edges else radius
    exact, other = (margrave.train(rows[:row_count], y_true[:row_count]) for row_count in (500, 100))
    rows, y_true, weights = rows[500:], y_true[500:], np.random.default_rng(0).uniform(0.5, 2, 400)
    validator, score_function = (
        Validator(exact, LabeledRows(rows, y_true, weights), 1, 0.005),
        getattr(metrics, f"{metric}_score"),
    )
    expected = [
        score_function(
            y_true,
            model.decision(rows) if metric == "roc_auc" else model.predict(rows),
            sample_weight=weights,
        )
        for model in (exact, other)
    ]
    result = validator.validate(other)
    assert validator.metric == metric
    assert (result.score, result.loss) == pytest.approx((expected[1], expected[0] - expected[1]))
    assert result.loss_bound > result.loss


def test_stratified_shuffle_starts_with_every_class_and_stays_proportional():
    classes = np.repeat([0, 1, 2], [900, 99, 1])
    order = shuffle_stratified(1000, classes, np.random.default_rng(0))
    assert sorted(order) == list(range(1000))
    assert set(classes[order[:3]]) == {0, 1, 2}
    assert np.bincount(classes[order[-200:]]).tolist() in ([180, 20], [181, 19])
