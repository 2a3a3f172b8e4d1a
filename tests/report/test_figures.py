"""Compare figure contents with independently computed values."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.contour import ContourSet
from scipy.sparse import csr_array
from sklearn.datasets import make_blobs
from sklearn.metrics import recall_score
from sklearn.metrics.pairwise import rbf_kernel

import margrave
from margrave.report import curves, plotting, support_plots
from margrave.report.attributions import build_attribution_section
from margrave.report.boundary import plot_boundary
from margrave.report.heat_map import plot_heat_maps
from margrave.report.projection import DirectionPlane, choose_plane
from margrave.report.sampling import sample_stratified_indices

ROWS, LABELS = make_blobs(80, 2, centers=2, cluster_std=1.5, random_state=0)
ROWS = ROWS * [1, 100] + [0, 5000]


def get_contour_vertices(axes, level):
    contours = [
        collection
        for collection in axes.collections
        if isinstance(collection, ContourSet) and list(collection.levels) == [level]
    ]
    return np.vstack([path.vertices for collection in contours for path in collection.get_paths()])


def test_contours_and_markers_match_boundary_margins_and_support_vectors():
    model = margrave.train(ROWS, LABELS)
    axes = plot_boundary(model, margrave.evaluate(model, ROWS, LABELS)).figure.axes[0]
    assert model.decision(get_contour_vertices(axes, 0)) == pytest.approx(0, abs=0.005)
    assert np.unique(model.decision(get_contour_vertices(axes, 1)).round(2)).tolist() == [-1, 1]
    assert sorted(axes.collections[-1].get_offsets().tolist()) == sorted(model.support_vectors.tolist())


def test_threshold_shifts_boundary():
    model = margrave.train(ROWS, LABELS, threshold=0.7)
    axes = plot_boundary(model, margrave.evaluate(model, ROWS, LABELS)).figure.axes[0]
    assert model.probabilities(get_contour_vertices(axes, 0))[:, 1] == pytest.approx(0.7, abs=0.005)


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_region_colors_match_predicted_classes(multiclass):
    rows, labels = make_blobs(90, 2, centers=3, random_state=0)
    model = margrave.train(rows, labels, multiclass=multiclass)
    axes = plot_boundary(model, margrave.evaluate(model, rows, labels)).figure.axes[0]
    regions = [
        collection
        for collection in axes.collections
        if isinstance(collection, ContourSet) and collection.filled
    ]
    inside_mask = np.array([region.get_paths()[0].contains_points(rows) for region in regions])
    assert np.array_equal(inside_mask.T, np.eye(3, dtype=bool)[model.predict(rows)])


def test_kernel_matrix_plot_is_sorted_by_class():
    model = margrave.train(ROWS, LABELS, gamma=0.3)
    image = (
        support_plots.plot_kernel_matrix(model, margrave.evaluate(model, ROWS, LABELS))
        .figure.axes[0]
        .images[0]
    )
    scaled = (ROWS - ROWS.mean(axis=0)) / ROWS.std(axis=0)
    for first, second in (0, 0), (0, 1), (1, 1):
        block = np.asarray(image.get_array())[40 * first : 40 * first + 40, 40 * second : 40 * second + 40]
        expected = rbf_kernel(scaled[first == LABELS], scaled[second == LABELS], gamma=0.3)
        assert np.sort(block.ravel()) == pytest.approx(np.sort(expected.ravel()))


def test_subsampled_curves_preserve_auc_and_minority_fraction(monkeypatch):
    monkeypatch.setattr(curves, "_MAX_ROWS_PER_LABEL", 2000)
    noise = np.random.default_rng(0).normal(size=(20_000, 1))
    y_true = np.arange(20_000) % 100 == 0
    model = margrave.train([[-1], [1]], [False, True], kernel="linear")
    evaluation = margrave.evaluate(model, noise + 1.5 * y_true[:, None], y_true)
    roc, pr = (panel.figure.axes[0].lines[0].get_data() for panel in curves.plot_ranking_curves(evaluation))
    assert np.trapezoid(roc[1], roc[0]) == pytest.approx(evaluation.scores["roc_auc"], abs=0.01)
    assert pr[1][0] == pytest.approx(0.01)


def test_calibration_bins_are_weighted_fractions():
    probabilities, outcomes, weights = np.array([[0.1, 0.3, 0.8, 0.9], [0, 1, 1, 1], [3, 1, 1, 1]])
    centers, fractions, _ = curves.compute_calibration_bins(
        probabilities, outcomes, weights, np.array([0.4, 0.6])
    )
    assert [*centers, *fractions] == pytest.approx([0.15, 0.85, 0.25, 1])


def test_slice_uses_important_features_and_describes_fixed_values():
    noise = np.random.default_rng(0).normal(size=(2, 201))
    frame = pl.DataFrame(
        {"idle": noise[0], "shop": ["a", "b", "b"] * 67, "kind": ["x", "y"] * 100 + ["y"], "age": noise[1]}
    )
    model = margrave.train(frame, (noise[1] > 0) ^ (frame["kind"] == "x").to_numpy(), C=10)
    plane, fidelity = choose_plane(model, model.encoder.encode(frame).matrix)
    fixed_values = {"idle": np.median(noise[0]), "shop": "b"}
    assert [axis.name for axis in plane.axes] == ["age", "kind"]
    assert f"idle = {fixed_values['idle']:.4g}, shop = b" in plane.description
    assert np.array_equal(
        plane.reconstruct_rows(np.array([[0.5, 1.2]])),
        model.encoder.encode([fixed_values | {"age": 0.5, "kind": "y"}]).matrix,
    )
    sliced_frame = frame.with_columns(**{name: pl.lit(value) for name, value in fixed_values.items()})
    agreement = recall_score(model.predict(frame), model.predict(sliced_frame), average=None)
    assert [*fidelity.by_outcome.values()] == agreement.tolist()


@pytest.mark.parametrize("container", [np.array, csr_array])
def test_projection_round_trips_coplanar_rows(container):
    rows = ROWS @ np.random.default_rng(0).normal(size=(2, 70))
    plane = DirectionPlane(margrave.train(rows, LABELS), container(rows), LABELS[:, None] * 1.0)
    assert csr_array(plane.reconstruct_rows(plane.project_rows(container(rows)))).toarray() == pytest.approx(
        rows
    )


def test_heat_map_positions_and_annotates_candidates():
    candidates = [
        {"C": 1, "gamma": "scale", "epsilon": 0.2, "score": 0.7, "status": "ok"},
        {"C": 1, "gamma": "scale", "epsilon": 0.1, "score": 0.5, "status": "ok"},
        {"C": 1, "gamma": 2, "epsilon": 0.1, "score": 0.9, "status": "ok", "rows": 50},
        {"C": np.inf, "gamma": 2, "epsilon": 0.1, "score": None, "status": "infeasible"},
    ]
    (panel,) = plot_heat_maps(SimpleNamespace(cells=candidates, metric="r2"))
    axes = panel.figure.axes[0]
    annotations = {text.get_position(): text.get_text() for text in axes.texts}
    assert annotations == {(1, 0): "0.7", (0, 0): "(0.9)", (0, 1): "\N{MULTIPLICATION SIGN}"}
    assert [label.get_text() for label in axes.get_xticklabels()] == ["2", "scale"]
    assert axes.patches[0].get_xy() == (0.5, -0.5)
    for expected_text in "best over epsilon", "subsample", "infeasible", "not evaluated":
        assert expected_text in panel.caption


@given(st.lists(st.integers(1, 400), min_size=1, max_size=30), st.booleans())
def test_sample_is_bounded_and_includes_every_group(counts, is_balanced):
    groups = np.repeat(np.arange(len(counts)), counts)
    row_indices = sample_stratified_indices(groups, 100, is_balanced)
    assert len(set(row_indices)) == len(row_indices) <= 200
    assert set(groups[row_indices]) == set(groups)


@given(st.lists(st.floats(-1e150, 1e150), min_size=1, max_size=60))
def test_axis_range_strictly_contains_median(values):
    low, high = plotting.compute_axis_limits(np.array(values))
    assert low < sorted(values)[len(values) // 2] < high


def test_one_heat_map_per_kernel():
    candidates = [
        {"kernel": "linear", "C": 1, "score": 0.9, "status": "ok"},
        {"kernel": "rbf", "C": 1, "gamma": 2, "score": 0.8, "status": "ok"},
    ]
    panels = plot_heat_maps(SimpleNamespace(cells=candidates, metric="r2"))
    assert {panel.title: panel.figure.axes[0].texts[0].get_text() for panel in panels} == {
        "Scores by C, linear kernel": "0.9",
        "Scores, C by gamma, RBF kernel": "0.8",
    }


def test_slice_shows_rare_class_far_from_median_row():
    rows = np.random.default_rng(0).normal(size=(1500, 5))
    model = margrave.train(rows, (rows > 0).all(axis=1), C=10)
    assert min(choose_plane(model, rows)[1].by_outcome.values()) > 0.3


@given(st.floats(-1e6, -1e-3), st.floats(1e-3, 1e6))
def test_no_bin_straddles_zero(low, high):
    edges = plotting.compute_bin_edges(low, high, 48)
    assert 0 in edges and edges[1] > low - 1e-6 and edges[-1] == pytest.approx(high, abs=(high - low) / 47)


def test_importance_is_mean_absolute_linear_contribution():
    model = margrave.train(ROWS, ROWS @ [3, -0.01], kernel="linear", epsilon=0.001, C=100)
    bars = (
        build_attribution_section(model, margrave.evaluate(model, ROWS, ROWS @ [3, -0.01]))[0]
        .figure.axes[0]
        .patches
    )
    expected = np.abs((ROWS - ROWS.mean(axis=0)) * [3, 0.01]).mean(axis=0)
    assert [bar.get_width() for bar in bars] == pytest.approx(sorted(expected, reverse=True), rel=0.02)


def test_feature_plot_omits_imputed_values_and_labels_zero_exactly():
    prices = np.where(np.arange(80) < 10, np.nan, np.arange(-10, 70) ** 4 / 7.0)
    frame = pl.DataFrame({"price": prices, "target": ~(prices < 1e5)})
    model = margrave.train(frame, skew=True)
    panel = build_attribution_section(model, margrave.evaluate(model, frame))[0]
    axes = panel.figure.axes[0]
    assert len(axes.collections[0].get_offsets()) == 70 and "missing" in panel.caption
    assert "0" in [label.get_text() for label in axes.get_xticklabels()]
