"""Compare `explain` with shap and shapiq: `python -m benchmarks.explaining`.

All explain one RBF model fitted by scikit-learn, and Margrave and shap use the same background rows. shapiq
takes no background: it drops a feature's kernel factor, which is 1/16 of the work and gives different values.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import cyclopts
import numpy as np
from sklearn.svm import SVC

import margrave
from margrave.arrays import Floats

BACKGROUND_ROWS = 16
# (training rows, features). These give about 1,000, 1,000 and 5,000 support vectors.
CASES = (1_300, 20), (1_100, 100), (8_000, 20)
ExplainFunction = Callable[[Floats], Floats]


def fit_svc(row_count: int, feature_count: int) -> tuple[SVC, Floats]:
    """Return an SVC fitted to `row_count` generated rows, and 300 holdout rows."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(row_count + 300, feature_count))
    signal = np.sin(2 * rows[:, 0]) + rows @ rng.normal(size=feature_count) / np.sqrt(feature_count)
    labels = signal + rng.normal(size=len(rows)) > 0
    return SVC().fit(rows[:row_count], labels[:row_count]), rows[row_count:]


def build_peer_explainers(
    svc: SVC, model: margrave.Model, background: Floats
) -> Iterator[tuple[str, ExplainFunction, bool]]:
    """Yield each installed peer's name, its explain function, and whether it estimates Margrave's values."""
    if find_spec("shap"):
        import shap

        for library, decision in ("scikit-learn", svc.decision_function), ("Margrave", model.decision):
            shap_values = partial(
                shap.KernelExplainer(decision, background).shap_values, l1_reg=False, silent=True
            )
            yield f"KernelExplainer on {library}'s decision", shap_values, True
    if find_spec("shapiq"):
        from shapiq.explainer.product_kernel import ProductKernelExplainer

        explainer = ProductKernelExplainer(svc)
        yield "shapiq", lambda rows: explainer.explain(rows[0]).values, False


def time_explainer(explain: ExplainFunction, rows: Floats, seconds: float) -> tuple[float, Floats]:
    """Repeat `explain(rows)` for `seconds`. Return the minimum seconds per row, and the values."""
    min_seconds, deadline = np.inf, time.perf_counter() + seconds
    while min_seconds == np.inf or time.perf_counter() < deadline:
        start = time.perf_counter()
        values = explain(rows)
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return min_seconds / len(rows), values


def compare_explainers(row_count: int, feature_count: int, seconds: float) -> Iterator[list[str]]:
    svc, rows = fit_svc(row_count, feature_count)
    model, background, rows = margrave.from_sklearn(svc), rows[:BACKGROUND_ROWS], rows[BACKGROUND_ROWS:]
    case_cells = [f"{len(svc.support_):,}", str(feature_count)]

    def explain_with_margrave(rows: Floats, threads: int | None = None) -> Floats:
        return model.explain(rows, background, threads).values

    explain_with_margrave(rows)
    single_row_seconds, exact_values = time_explainer(
        partial(explain_with_margrave, threads=1), rows[:1], seconds
    )
    batch_seconds_per_row = time_explainer(explain_with_margrave, rows, seconds)[0]
    yield [*case_cells, "Margrave, one row on one core", f"{1e3 * single_row_seconds:.3g}", "1", "exact"]
    yield [
        *case_cells,
        "Margrave, a batch on all cores",
        f"{1e3 * batch_seconds_per_row:.3g}",
        f"{batch_seconds_per_row / single_row_seconds:.2f}",
        "exact",
    ]
    for name, explain, is_comparable in build_peer_explainers(svc, model, background):
        peer_seconds, values = time_explainer(explain, rows[:1], seconds)
        error = (
            f"{abs(values - exact_values).max() / abs(exact_values).max():.2%}"
            if is_comparable
            else "not comparable"
        )
        yield [
            *case_cells,
            name,
            f"{1e3 * peer_seconds:,.1f}",
            f"{peer_seconds / single_row_seconds:,.0f}",
            error,
        ]


def main(*, seconds: float = 1.5, cases: int = len(CASES)) -> None:
    """Print a Markdown table. The error is the maximum absolute error divided by the largest value.

    Parameters
    ----------
    seconds
        Duration for which each measurement is repeated.
    cases
        Number of cases to run.
    """
    print("| vectors | features | explainer | ms per row | ratio to Margrave, one row | error |")
    print("|---:|---:|---|---:|---:|---:|")
    for row_count, feature_count in CASES[:cases]:
        for cells in compare_explainers(row_count, feature_count, seconds):
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
