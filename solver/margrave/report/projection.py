"""Two-dimensional planes through the encoded feature space, on which predictions are plotted."""

import warnings
from typing import NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array
from sklearn.utils.extmath import randomized_svd

from margrave.arrays import Array, Floats, Indices, Matrix, to_dense
from margrave.encoding import EncodedRows, Feature
from margrave.evaluation.predictions import compute_predictions
from margrave.model import Model, get_scorer
from margrave.report.features import (
    format_feature_value,
    get_feature_coordinates,
    get_full_column_slice,
    get_levels,
)
from margrave.report.formatting import sanitize_text

_MAX_FEATURES, _MAX_LEVELS, _MAX_COLUMNS = 100, 12, 1024
_MAX_PERMUTATION_ROWS, _PERMUTATION_BUDGET_SECONDS = 200, 0.3
_MAX_LISTED_VALUES, _BOUNDARY_ANCHOR_COUNT = 8, 6
# Feature axes are easier to read, so they are preferred if they reach this fraction of the best fidelity.
_MIN_RELATIVE_FIDELITY = 0.9
_MAX_AXIS_CORRELATION = 0.9
_AXIS_TYPES = ("number", "boolean", "category")


class Plane(Protocol):
    axes: tuple[Feature, ...]
    feature_indices: list[int]  # the features on the axes; empty if the axes are not features
    description: str

    def project_rows(self, matrix: Matrix) -> Floats:
        """Return coordinates, shape (row_count, axis_count). An unseen or missing category is NaN."""

    def reconstruct_rows(self, coordinates: Floats) -> Matrix:
        """Return the encoded rows at `coordinates`."""


class Fidelity(NamedTuple):
    """The agreement, from 0 to 1, between predictions for the projected rows and for the original rows."""

    overall: float  # macro-averaged over outcomes
    by_outcome: dict[int, float]


def _build_sparse_rows(values: Floats, column_indices: Indices, column_count: int) -> csr_array:
    indptr = np.arange(len(values) + 1) * len(column_indices)
    return csr_array(
        (values.ravel(), np.tile(column_indices, len(values)), indptr), shape=(len(values), column_count)
    )


def _compute_representative_row(model: Model, matrix: Matrix) -> Floats:
    """Return a row of median numbers, most frequent categories, mean dates and vectors, and empty texts."""
    encoder, row = model.encoder, np.ravel(matrix.mean(axis=0))
    for feature_index, feature in enumerate(encoder.features):
        feature_values = row[get_full_column_slice(encoder, feature_index)]
        if feature.type in ("number", "boolean"):
            feature_values[:] = np.quantile(
                to_dense(matrix[:, get_full_column_slice(encoder, feature_index)]),
                0.5,
                axis=0,
                method="lower",
            )
        elif feature.type in ("category", "text"):
            feature_values[:] = (np.arange(len(feature_values)) == feature_values.argmax()) & (
                feature.type == "category"
            )
    return row[None]


class FeaturePlane:
    """A plane along one or two features, with the others fixed at their values in the row `anchor`."""

    def __init__(
        self, model: Model, feature_indices: list[int], anchor: Floats, anchor_description: str
    ) -> None:
        self._encoder, self.feature_indices, self._anchor = model.encoder, feature_indices, anchor[0].copy()
        features = model.encoder.features
        self.axes = tuple(features[index] for index in feature_indices)
        for index in feature_indices:
            self._anchor[get_full_column_slice(model.encoder, index)] = 0.0
        feature_count_text = "only these two features" if len(feature_indices) == 2 else "only this feature"
        self.description = f"Exact: the model has {feature_count_text}."
        if fixed_indices := [index for index in range(len(features)) if index not in feature_indices]:
            values = {
                index: format_feature_value(model.encoder, index, anchor)
                for index in fixed_indices[:_MAX_LISTED_VALUES]
            }
            fixed_labels = [
                sanitize_text(features[index].name, 24) + (f" = {value}" if value else "")
                for index, value in values.items()
            ]
            suffix = (
                f" and {len(fixed_indices) - len(fixed_labels)} more"
                if len(fixed_indices) > len(fixed_labels)
                else ""
            )
            self.description = (
                "A slice along two of the most important features. "
                f"The others are fixed at {anchor_description}: {', '.join(fixed_labels)}{suffix}."
            )

    def project_rows(self, matrix: Matrix) -> Floats:
        return np.column_stack(
            [get_feature_coordinates(self._encoder, index, matrix) for index in self.feature_indices]
        )

    def reconstruct_rows(self, coordinates: Floats) -> Matrix:
        layout, stored_mask = self._encoder.layout, self._anchor != 0
        for index in self.feature_indices:
            stored_mask[layout.get_column_slice(index)] = True
        column_indices = np.flatnonzero(stored_mask | (not layout.is_sparse))
        rows = np.tile(self._anchor[column_indices], (len(coordinates), 1))
        for index, axis, values in zip(self.feature_indices, self.axes, coordinates.T, strict=True):
            first_column = column_indices.searchsorted(layout.column_offsets[index])
            if levels := get_levels(axis):
                values = values.round().clip(0, len(levels) - 1)
            if axis.categories:
                rows[:, first_column : first_column + len(levels)] = values[:, None] == np.arange(len(levels))
            else:
                rows[:, first_column] = values
        return _build_sparse_rows(rows, column_indices, layout.width) if layout.is_sparse else rows


class DirectionPlane:
    """A plane through the mean row, along partial least squares directions or else principal components."""

    axes: tuple[Feature, ...] = (Feature("First direction"), Feature("Second direction"))

    def __init__(self, model: Model, matrix: Matrix, responses: Floats) -> None:
        self.feature_indices: list[int] = []
        matrix, scale = matrix[:, : model.encoder.width], model.scaler.scale
        means = np.ravel(matrix.mean(axis=0))
        if isinstance(matrix, np.ndarray):
            variances = matrix.var(axis=0)
        else:
            variances = np.ravel(matrix.power(2).mean(axis=0)) - means**2
        self._column_indices = np.sort(np.argsort(-variances * scale**2, kind="stable")[:_MAX_COLUMNS])
        self._means, self._scale = means[self._column_indices], scale[self._column_indices]
        # For sparse input, the other columns stay zero, their most common value.
        self._base_row = means if isinstance(matrix, np.ndarray) else None
        self._column_count = model.encoder.width
        centered_rows = self._standardize_rows(matrix)
        self._directions = np.zeros((0, len(self._column_indices)))
        responses = responses - responses.mean(axis=0)
        # Partial least squares: each direction is fitted to the residual of the previous one.
        for _ in range(2):
            deflated_rows = centered_rows - centered_rows @ self._directions.T @ self._directions
            covariance = responses.T @ deflated_rows
            is_correlated = np.linalg.norm(covariance) > 1e-9 * np.linalg.norm(deflated_rows)
            direction = randomized_svd(covariance if is_correlated else deflated_rows, 1, random_state=0)[2]
            self._directions = np.vstack([self._directions, direction])
            coordinates = centered_rows @ direction.T
            responses = (
                responses - coordinates @ np.linalg.lstsq(coordinates, responses)[0]
                if is_correlated
                else responses
            )
        method = "partial least squares directions" if responses.size else "principal components"
        self.description = (
            f"A slice through the mean row of {model.encoder.width:,} columns, along two "
            f"{method}, in scaled units."
        )

    def _standardize_rows(self, matrix: Matrix) -> Floats:
        return (to_dense(matrix[:, self._column_indices]) - self._means) * self._scale

    def project_rows(self, matrix: Matrix) -> Floats:
        return self._standardize_rows(matrix) @ self._directions.T

    def reconstruct_rows(self, coordinates: Floats) -> Matrix:
        values = self._means + coordinates @ self._directions / np.where(self._scale == 0, 1, self._scale)
        if self._base_row is None:
            return _build_sparse_rows(values, self._column_indices, self._column_count)
        rows = np.tile(self._base_row, (len(coordinates), 1))
        rows[:, self._column_indices] = values
        return rows


def _select_axis_features(model: Model, matrix: Matrix, candidates: list[int]) -> list[int]:
    """Select two of `candidates` for the axes, by permutation importance on the margins."""
    row_budget = _PERMUTATION_BUDGET_SECONDS / (len(candidates) * get_scorer(model).row_seconds + 1e-9)
    rows = matrix[: int(np.clip(row_budget, 20, _MAX_PERMUTATION_ROWS))]
    original_margins = get_scorer(model).compute_margins(rows)
    # the rows are already shuffled
    permutation_delta = rows[np.roll(np.arange(rows.shape[0]), 1)] - rows

    def compute_importance(feature_index: int) -> float:
        column_mask = np.zeros(rows.shape[1])
        column_mask[get_full_column_slice(model.encoder, feature_index)] = 1
        permuted_rows = rows + permutation_delta * column_mask
        if not isinstance(rows, np.ndarray):
            permuted_rows = csr_array(permuted_rows)
        return np.abs(get_scorer(model).compute_margins(permuted_rows) - original_margins).mean()

    ranked_indices = sorted(candidates, key=compute_importance, reverse=True)
    coordinates = {
        feature_index: np.nan_to_num(get_feature_coordinates(model.encoder, feature_index, rows))
        for feature_index in ranked_indices
    }
    # Avoid two low-cardinality axes, on which points overlap, and correlated axes, on which they form a line.
    x_feature_index = next(
        (
            feature_index
            for feature_index in ranked_indices
            if len(np.unique(coordinates[feature_index])) > _MAX_LEVELS
        ),
        ranked_indices[0],
    )
    ranked_indices.remove(x_feature_index)
    # corrcoef warns for a constant column or a single row
    with warnings.catch_warnings(action="ignore"):
        uncorrelated_indices = [
            feature_index
            for feature_index in ranked_indices
            if abs(np.corrcoef(coordinates[x_feature_index], coordinates[feature_index])[0, 1])
            < _MAX_AXIS_CORRELATION
        ]
    return [x_feature_index, (uncorrelated_indices or ranked_indices)[0]]


def _compute_fidelity(model: Model, plane: Plane, matrix: Matrix, outcomes: Array) -> Fidelity:
    projected_outcomes = np.asarray(
        model.score(EncodedRows(plane.reconstruct_rows(plane.project_rows(matrix)), {}, {})).outcomes
    )
    if model.task == "regress":
        mean_squared_error, variance = np.mean((projected_outcomes - outcomes) ** 2), outcomes.var()
        r2 = 1 - mean_squared_error / variance if variance else mean_squared_error == 0
        return Fidelity(max(0.0, float(r2)), {})
    agreement_by_outcome = {
        outcome: float(np.mean(projected_outcomes[outcomes == outcome] == outcome))
        for outcome in np.unique(outcomes).tolist()
    }
    return Fidelity(float(np.mean([*agreement_by_outcome.values()])), agreement_by_outcome)


def _build_feature_planes(model: Model, matrix: Matrix, predicted_margins: Floats) -> list[Plane]:
    """Build planes through the representative row and through rows near the decision boundary.

    A rare class may be predicted nowhere near the representative row.
    """
    if len(features := model.encoder.features) > _MAX_FEATURES:
        return []
    eligible_indices = [
        index
        for index, feature in enumerate(features)
        if feature.type in _AXIS_TYPES and len(feature.categories) <= _MAX_LEVELS
    ]
    if len(eligible_indices) < 2:
        return []
    matrix = matrix[:, : model.encoder.width]
    feature_indices = _select_axis_features(model, matrix, eligible_indices)
    anchor_count = 0 if model.task == "regress" else _BOUNDARY_ANCHOR_COUNT
    boundary_row_indices = np.abs(predicted_margins).argsort()[:anchor_count]
    return [
        FeaturePlane(
            model,
            feature_indices,
            _compute_representative_row(model, matrix),
            "their median or mode",
        ),
        *(
            FeaturePlane(
                model,
                feature_indices,
                to_dense(matrix[[row_index]]),
                "the values of a row near the decision boundary",
            )
            for row_index in boundary_row_indices
        ),
    ]


def choose_plane(model: Model, matrix: Matrix) -> tuple[Plane, Fidelity | None]:
    """Return the plane that best represents `matrix`, and its fidelity (None if the plane is exact)."""
    features = model.encoder.features
    if len(features) <= 2 and all(feature.type in _AXIS_TYPES for feature in features):
        return FeaturePlane(model, list(range(len(features))), np.zeros((1, model.encoder.width)), ""), None
    predictions = compute_predictions(model, matrix, None, model.classes or ())
    outcomes = predictions.outcomes
    responses = outcomes[:, None] / (np.abs(outcomes).max() or 1)
    if model.classes:
        responses = outcomes[:, None] == np.unique(outcomes)[1:]
    elif model.task == "novelty":
        # Outliers lie in all directions, so use principal components.
        responses = responses[:, :0]
    planes = [
        *_build_feature_planes(model, matrix, predictions.predicted_margins),
        DirectionPlane(model, matrix, responses),
    ]
    scored_planes = [(plane, _compute_fidelity(model, plane, matrix, outcomes)) for plane in planes]
    best = max(scored_planes, key=lambda pair: pair[1].overall)
    best_feature_plane = max(scored_planes[:-1], key=lambda pair: pair[1].overall, default=best)
    return next(
        pair
        for pair in (scored_planes[0], best_feature_plane, best)
        if _is_fidelity_acceptable(pair[1], best[1])
    )


def _is_fidelity_acceptable(fidelity: Fidelity, best: Fidelity) -> bool:
    """Return whether `fidelity` is close to `best` and retains every outcome that `best` does."""
    loses_outcome = any(
        agreement == 0 < best.by_outcome[outcome] for outcome, agreement in fidelity.by_outcome.items()
    )
    return fidelity.overall >= _MIN_RELATIVE_FIDELITY * best.overall and not loses_outcome
