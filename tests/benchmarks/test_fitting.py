"""The fitting benchmark's verification and speedup calculations, on which its reported results depend."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import margrave
from benchmarks.cases import Case, SyntheticData, generate_split, load_split, load_suites
from benchmarks.fitting.command import main
from benchmarks.fitting.implementations import IMPLEMENTATIONS
from benchmarks.fitting.results import BenchmarkRun, TrialResult, read_run
from benchmarks.fitting.tables import compute_speedup, format_markdown
from benchmarks.fitting.verification import Solution, SolutionVerifier

CASES = [
    Case(SyntheticData(), "SVC", {"C": 3}),
    Case(SyntheticData(classes=4), "SVC", {"kernel": "poly", "coef0": 1}),
    Case(SyntheticData(), "SVC", {"kernel": "linear", "C": 0.1}),
    Case(SyntheticData(classes=3), "NuSVC", {"nu": 0.4}),
    Case(SyntheticData(classes=5), "SVR", {"epsilon": 0.3}),
    Case(SyntheticData(classes=5), "NuSVR"),
    Case(SyntheticData(), "OneClassSVM", {"nu": 0.2}),
]


def fit_case(case):
    split = generate_split(case.source, 300)
    split = split._replace(X_test=split.X_test[:300], y_test=split.y_test[:300])
    estimator = getattr(margrave, case.estimator)(gamma=0.05, **case.options).fit(
        split.X_train, split.y_train
    )
    return split, estimator, Solution.from_estimator(estimator, 0.05, "float64")


@pytest.mark.parametrize("case", CASES)
def test_verifier_reproduces_kkt_gap_and_predictions(case):
    split, estimator, solution = fit_case(case)
    for rows in split.X_train, csr_array(split.X_train):
        verifier = SolutionVerifier(case, split._replace(X_train=rows), solution)
        assert 0 < verifier.compute_kkt_gap() <= estimator.kkt_gap_ * 1.001
        # Their kkt_gap_ is the maximum over two scalings.
        if case.estimator not in ("NuSVC", "OneClassSVM"):
            assert verifier.compute_kkt_gap() == pytest.approx(estimator.kkt_gap_, rel=1e-3)
        assert_allclose(
            verifier.predict(split.X_test, break_ties=True), estimator.predict(split.X_test), atol=1e-9
        )
    perturbed_solution = replace(
        solution, dual_coef=solution.dual_coef * np.linspace(0.5, 1, len(solution.support))
    )
    assert SolutionVerifier(case, split, perturbed_solution).compute_kkt_gap() > 0.05


@pytest.mark.parametrize("container", ["dense", "csr"])
@pytest.mark.parametrize("name", ["scikit-learn", "intelex-float64"])
@pytest.mark.parametrize("case", [CASES[0], CASES[1], CASES[4]])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_peer_predicts_correctly_from_imported_solution(case, name, container):
    peer = IMPLEMENTATIONS[name]
    if not peer.is_installed:
        pytest.skip(f"{name} is not installed")
    split, _, solution = fit_case(case)
    peer_estimator = peer.import_solution(
        case, solution, peer.convert_rows(split.X_train, container), split.y_train
    )
    expected = SolutionVerifier(case, split, solution).predict(split.X_test, break_ties=False)
    assert_allclose(peer_estimator.predict(peer.convert_rows(split.X_test, container)), expected, atol=1e-9)


def test_timed_out_peer_gives_lower_bound_on_speedup():
    results = {
        "margrave": TrialResult(fit_seconds=2),
        "slow": TrialResult(fit_seconds=30),
        "timed out": TrialResult(fit_seconds=10, timed_out=True),
    }
    assert (
        str(compute_speedup(results, "fit_seconds")) == "≥ 5.00x"
        and compute_speedup(results, "fit_seconds", "timed out") is None
    )
    completed_results = results | {"fast": TrialResult(fit_seconds=10)}
    assert str(compute_speedup(completed_results, "fit_seconds")) == "5.00x"
    other_results = {"margrave": TrialResult(fit_seconds=1), "fast": TrialResult(fit_seconds=45)}
    assert "| fit | 2 | ≥ 15.0x | ≥ 5.00x (a) |" in format_markdown(
        BenchmarkRun("", {"suite": {"a": results, "b": other_results}})
    )


def test_test_rows_are_standardized_with_training_statistics(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.csv").write_text("x,target\n1,b\n3,a\n99,c\n")
    (tmp_path / "set" / "test.csv").write_text("x,target\n6,b\n")
    split = load_split(Case("set", rows=2, standardize=True), tmp_path)
    for actual, expected in zip(split, ([[-1], [1]], [1, 0], [[4]], [1]), strict=True):
        assert_array_equal(actual, expected)


def test_command_runs_case_and_writes_chart(tmp_path, capsys):
    output, chart = tmp_path / "run.json", tmp_path / "run.svg"
    options = "--implementations", "margrave,scikit-learn", "-o", str(output), "--chart", str(chart)
    assert main([str(tmp_path), "200-rows", *options]) == 0
    margrave_result, sklearn_result = read_run(output).suites["shapes"]["200-rows"].values()
    assert (
        0 < margrave_result.kkt_gap <= 1e-3
        and margrave_result.differing_labels == sklearn_result.differing_labels == 0
    )
    assert (
        margrave_result.score == pytest.approx(sklearn_result.score, abs=0.002)
        and margrave_result.score > 0.8
    )
    assert "| 200-rows | scikit-learn |" in capsys.readouterr().out and "200-rows" in chart.read_text()


@pytest.mark.parametrize(
    ("case", "expected_message"), [("a9b", "choose from"), (next(iter(load_suites())), "has no train")]
)
def test_invalid_case_is_reported_before_running(tmp_path, capsys, case, expected_message):
    assert main([str(tmp_path), case]) == 2
    assert expected_message in capsys.readouterr().err
