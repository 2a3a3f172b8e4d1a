"""Convert a finished search to JSON-compatible records and notes."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from margrave.evaluation.scores import Scores
from margrave.formatting import format_count
from margrave.tuning.adjustment import Adjustment
from margrave.tuning.cross_validation import CandidateResult
from margrave.tuning.grid_search import GridSearch
from margrave.tuning.parameter_grid import Candidate
from margrave.tuning.search_config import ScoringConfig, SearchConfig


def get_reported_options(candidate: Candidate, config: SearchConfig) -> dict[str, Any]:
    """Return the candidate's C, gamma, nu and other searched options."""
    searched_names = ("kernel", "epsilon", "skew") if config.is_automatic else config.list_axes
    return {
        name: value
        for name, value in candidate.options.items()
        if name in ("C", "gamma", "nu", *searched_names)
    }


def _get_candidate_options(candidate: Candidate, config: SearchConfig) -> dict[str, Any]:
    column_options = {"relevance": candidate.relevance_iterations, "trend": candidate.trend}
    return get_reported_options(candidate, config) | {
        name: value for name, value in column_options.items() if value is not None
    }


def get_tuned_options(candidate: Candidate, config: SearchConfig) -> dict[str, Any]:
    """Return the candidate's options that the user did not fix to one value."""
    fixed_names = config.axis_values.keys() - config.list_axes
    return {
        name: value
        for name, value in _get_candidate_options(candidate, config).items()
        if name not in fixed_names
    }


def build_candidate_records(search: GridSearch, config: SearchConfig) -> list[dict[str, Any]]:
    """Return one record per candidate, best first, with failed candidates last."""

    def build_record(result: CandidateResult) -> dict[str, Any]:
        record = _get_candidate_options(result.candidate, config) | dict.fromkeys(
            ["score", "spread", "support_vectors"]
        )
        record["status"] = result.status
        if result.status == "ok":
            record |= {"score": result.score, "spread": result.std}
            record |= {"support_vectors": result.support_vector_count, "fold_scores": list(result.scores)}
        else:
            record["reason"] = result.reason
        return record | (
            {"rows": search.get_sample_row_count(result.fraction)} if result.fraction < 1 else {}
        )

    failed_results = [result for result in search.results.values() if result.status != "ok"]
    return [build_record(result) for result in (*search.rank_results(), *failed_results)]


def generate_search_notes(
    search: GridSearch, best: CandidateResult, scoring: ScoringConfig, adjustment: Adjustment
) -> Iterator[str]:
    failed_results = [
        result for result in search.results.values() if result.status not in ("ok", "out of time")
    ]
    for status, count in Counter(result.status for result in failed_results).items():
        reason = next(result.reason for result in failed_results if result.status == status)
        yield f"Marked {format_count(count, 'candidate')} as {status} ({reason.removeprefix(f'{status}: ')})."
    yield from search.get_notes(best)
    if best.candidate.trend is False:
        yield "Dropped the time column's trend, which did not improve the score on later rows."
    if scoring.positive_index is not None:
        yield "The bias was moved to the threshold with the best out-of-fold F1."
    elif adjustment != Adjustment():
        yield (
            f"Predictions are calibrated on out-of-fold predictions: multiplied by {adjustment.slope:.3g}, "
            f"{'plus' if adjustment.shift > 0 else 'minus'} {abs(adjustment.shift):.3g}."
        )


def generate_accuracy_notes(config: SearchConfig, metric: str, scores: Scores) -> Iterator[str]:
    """Yield a note if the default metric, balanced accuracy, left plain accuracy below its baseline."""
    is_default = config.metric is None and metric == "balanced_accuracy"
    if is_default and scores["accuracy"] < scores["baseline"]["accuracy"]:
        yield (
            "Accuracy is below the majority-class baseline, because balanced_accuracy weights all classes "
            "equally. To weight all rows equally, pass --metric accuracy."
        )
