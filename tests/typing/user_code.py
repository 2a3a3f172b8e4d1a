"""User code that `make lint` checks with `mypy --strict`. It is never run.

Strict mode reports unused `type: ignore` comments, so each of them asserts that its line is a type error.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, assert_type

import numpy as np
from litestar import Litestar
from numpy.typing import NDArray

import margrave
from margrave_service import create_app

type Floats = NDArray[np.float64]


def use_functions(X: Floats, y: NDArray[np.int64]) -> None:
    model = margrave.train(
        Path("churn.csv"), "churned", C=10, gamma="auto", drop=["id", 2], encoding="cp1252"
    )
    assert_type(model, margrave.Model)
    assert_type(margrave.train(X, y, kernel=None, nu=None, class_weight={1: 5.0}), margrave.Model)
    assert_type(margrave.load("churn.margrave"), margrave.Model)
    assert_type(margrave.compress(model, X, y, vectors="auto", max_loss=0.01), margrave.Model)
    assert_type(model.decision(X), Floats)
    assert_type(model.summary.kkt_gap, float | None)

    result = margrave.tune(
        X, y, C=np.logspace(0, 2, 3), gamma=["scale", 0.1], kernel=["rbf", "poly"], degree=2
    )
    assert_type(result, margrave.Tuning)
    assert_type(result.model, margrave.Model)
    assert_type(result.best_score, float)
    assert_type(result.out_of_fold(), margrave.Evaluation)
    margrave.train(X, y, **result.best)

    evaluation = margrave.evaluate(model, "test.csv", positive="yes", separator=";")
    assert_type(evaluation.scores, dict[str, Any])
    assert_type(evaluation.notes, tuple[str, ...])

    explanation = model.explain(X)
    assert_type(explanation, margrave.Explanation)
    assert_type(explanation.feature_names, Sequence[str])
    assert_type(explanation.contributions(top=3), list[dict[str, float]])

    try:
        assert_type(
            margrave.publish(model, "models", name="churn", test="test.csv", sheet="May").version, str
        )
    except margrave.errors.RowError as error:
        assert_type(error.row, int)

    assert_type(create_app("models", max_rows=1000, api_key_file="key"), Litestar)


def use_estimators(X: Floats, y: Floats) -> None:
    classifier = margrave.SVC(C=10, kernel="precomputed", class_weight="balanced").fit(X, y)
    assert_type(classifier, margrave.SVC)
    assert_type(classifier.decision_function(X), Floats)
    assert_type(classifier.model_, margrave.Model)
    assert_type(margrave.NuSVR(nu=0.2, kernel=lambda a, b: a @ b.T).fit(X, y).predict(X), Floats)


def make_type_errors(model: margrave.Model) -> None:
    margrave.trian("churn.csv")  # type: ignore[attr-defined]
    margrave.train("churn.csv", n_jobs=2)  # type: ignore[call-arg]
    margrave.train("churn.csv", kernel="cubic")  # type: ignore[arg-type]
    margrave.train("churn.csv", task="cluster")  # type: ignore[arg-type]
    margrave.train("churn.csv", C=[1, 10])  # type: ignore[arg-type]
    margrave.tune("churn.csv", gamma="wide")  # type: ignore[arg-type]
    margrave.tune("churn.csv").best_params_  # type: ignore[attr-defined]  # noqa: B018
    margrave.compress(model, "churn.csv", vectors="few")  # type: ignore[arg-type]
    margrave.evaluate(model, "test.csv", header="yes")  # type: ignore[arg-type]
    margrave.publish(model, "models", seperator=";")  # type: ignore[call-arg]
    margrave.SVC(C="high")  # type: ignore[arg-type]
    margrave.SVC(decision_function_shape="all")  # type: ignore[arg-type]
    margrave.SVR(kernel="cubic")  # type: ignore[arg-type]
    create_app("models", max_row=1)  # type: ignore[call-arg]
