"""Format a benchmark run as Markdown tables."""

from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.fitting.results import MARGRAVE, BenchmarkRun, Table, TrialResult
from benchmarks.fitting.trial import BATCH_ROWS

METRIC_TITLES = {
    "fit_seconds": "fit",
    "predict_seconds": f"labels for {BATCH_ROWS:,} rows",
    "decision_seconds": "decision values, float64",
    "single_row_seconds": "one row",
}
ResultsByCase = dict[str, dict[str, TrialResult]]


class Speedup(NamedTuple):
    factor: float
    is_lower_bound: bool  # The fastest peer timed out.

    def __str__(self) -> str:
        return f"{'≥ ' * self.is_lower_bound}{self.factor:.{2 if self.factor < 10 else 1}f}x"


def compute_speedup(results: dict[str, TrialResult], metric: str, name: str = MARGRAVE) -> Speedup | None:
    """Return the fastest peer's time divided by that of `name`. A peer that timed out counts at its timeout."""
    peer_timings = [
        (getattr(result, metric), metric == "fit_seconds" and result.timed_out)
        for peer_name, result in results.items()
        if peer_name != MARGRAVE and getattr(result, metric)
    ]
    seconds = getattr(results.get(name), metric, None)
    if not (peer_timings and seconds) or (metric == "fit_seconds" and results[name].timed_out):
        return None
    peer_seconds, has_timed_out = min(peer_timings)
    return Speedup(peer_seconds / seconds, has_timed_out)


def compute_speedups(cases: ResultsByCase, metric: str) -> dict[str, Speedup]:
    return {case: ratio for case, results in cases.items() if (ratio := compute_speedup(results, metric))}


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, unit_seconds = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    value = seconds / unit_seconds
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:.{decimals}f} {unit}"


def format_megabytes(byte_count: int | None) -> str:
    return "" if byte_count is None else f"{byte_count / 1e6:,.0f} MB"


def _format_optional(value: object, format_spec: str = "") -> str:
    return "" if value is None else format(value, format_spec)


def _format_fit_cells(results: dict[str, TrialResult], name: str) -> list[str]:
    result = results[name]
    best_parameters = ", ".join(f"{option}={value:g}" for option, value in (result.best_params or {}).items())
    notes = (
        "timed out" if result.timed_out else None,
        "CSR" if result.container == "csr" else None,
        best_parameters,
        result.note,
    )
    return [
        "> " * result.timed_out + format_duration(result.fit_seconds),
        _format_optional(compute_speedup(results, "fit_seconds", name)),
        format_megabytes(result.peak_bytes),
        _format_optional(result.support_vectors, ","),
        _format_optional(result.score, ".4f"),
        _format_optional(result.kkt_gap, ".2e"),
        "; ".join(filter(None, notes)),
    ]


def _format_prediction_cells(results: dict[str, TrialResult], name: str) -> list[str]:
    result, cells = results[name], []
    for metric in "predict_seconds", "decision_seconds", "single_row_seconds":
        cells += [
            format_duration(getattr(result, metric)),
            _format_optional(compute_speedup(results, metric, name)),
        ]
    mismatch_count = result.differing_labels
    notes = (
        "Margrave's solution" if result.uses_imported_solution else None,
        f"extrapolated from {result.timed_rows:,} rows" if result.timed_rows != BATCH_ROWS else None,
    )
    agreement = (
        "" if mismatch_count is None else f"{mismatch_count} differ" if mismatch_count else "identical"
    )
    return [*cells, agreement, "; ".join(filter(None, notes))]


def _build_suite_tables(suite: str, cases: ResultsByCase) -> list[Table]:
    entries = [(case, name, results) for case, results in cases.items() for name in results]
    fit_table = Table(
        f"{suite}: fitting",
        ["case", "implementation", "time", "speedup", "peak memory", "vectors", "score", "KKT gap", "notes"],
        [
            [case, name, *_format_fit_cells(case_results, name)]
            for case, name, case_results in entries
            if case_results[name].fit_seconds or case_results[name].note
        ],
    )
    timing_headers = [cell for title in list(METRIC_TITLES.values())[1:] for cell in (title, "speedup")]
    prediction_table = Table(
        f"{suite}: prediction",
        ["case", "implementation", *timing_headers, "labels against float64", "notes"],
        [
            [case, name, *_format_prediction_cells(case_results, name)]
            for case, name, case_results in entries
            if case_results[name].predict_seconds
        ],
    )
    summary_table = Table(
        f"{suite}: Margrave against each case's fastest peer", ["", "cases", "geometric mean", "worst"], []
    )
    for metric, title in METRIC_TITLES.items():
        if ratios := compute_speedups(cases, metric):
            factors, lower_bound_flags = zip(*ratios.values(), strict=True)
            worst_case = min(ratios, key=ratios.__getitem__)
            mean = Speedup(geometric_mean(factors), any(lower_bound_flags))
            summary_table.rows.append(
                [title, str(len(ratios)), str(mean), f"{ratios[worst_case]} ({worst_case})"]
            )
    return [fit_table, prediction_table, summary_table]


def format_markdown(run: BenchmarkRun) -> str:
    tables = [table for suite, cases in run.suites.items() for table in _build_suite_tables(suite, cases)]
    parts = [run.machine]
    for table in [*tables, *run.extras.values()]:
        if table.rows:
            lines = [table.header, ["---"] * len(table.header), *table.rows]
            cells = ("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
            parts += [f"### {table.title}", "\n".join(cells)]
    return "\n\n".join(parts)
