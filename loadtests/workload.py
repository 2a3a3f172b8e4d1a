"""Generate valid random requests from a model's /model description, and validate the responses."""

import json
import math
from dataclasses import dataclass
from datetime import date, timedelta
from random import Random
from typing import Any

MAX_POOL_ROWS = 1024
# Wide models get fewer rows, to limit the load generator's memory.
MAX_POOL_VALUES = 500_000
MAX_BODIES_PER_REQUEST_TYPE = 64
NOISE = 0.25
MAX_DATE_OFFSET_DAYS = 180
# No route exposes the model's vocabulary or date ranges, so generated texts and dates may fall outside them.
EXPECTED_WARNING_PHRASES = ("unseen words", "outside the training range")
# No route exposes a model's vocabulary, so texts are made of common English words.
WORDS = (  # noqa: SIM905
    "the to and a of i you my is it in for not have can this that on with was do how what why new get now "
    "please time call need card money order good"
).split()


def _perturb_number(example_value: float | None, rng: Random) -> float:
    return float(f"{rng.gauss(example_value or 0, NOISE * abs(example_value or 1)):.6g}")


def _perturb_date(example_value: str, rng: Random) -> str:
    """Shift `example_value` by a random number of days, keeping its format and time of day."""
    try:
        day = date.fromisoformat(example_value[:10])
    except ValueError:
        return example_value
    return f"{day + timedelta(rng.randint(-MAX_DATE_OFFSET_DAYS, MAX_DATE_OFFSET_DAYS))}{example_value[10:]}"


def _generate_cell(feature: dict[str, Any], example_value: Any, rng: Random) -> Any:
    match feature["type"]:
        # The server hides the categories of some features. Those are sent as missing values.
        case "category":
            return rng.choice(feature["categories"] or [None])
        case "boolean":
            return rng.random() < 0.5
        case "date":
            return example_value and _perturb_date(example_value, rng)
        case "text":
            return " ".join(rng.choices(WORDS, k=rng.randint(3, 30)))
        case "vector":
            return [_perturb_number(value, rng) for value in example_value]
    return _perturb_number(example_value, rng)


def generate_row(model: dict[str, Any], rng: Random) -> Any:
    """Return a row in the example's format, with perturbed numbers and randomly chosen categories."""
    example, features = model["example"], model["features"]
    if isinstance(example, list):
        return [
            _generate_cell(feature, example_value, rng)
            for feature, example_value in zip(features, example, strict=True)
        ]
    if isinstance(example.get("indices"), list):
        cells = dict(zip(example["indices"], example["values"], strict=True))
        cells = {index: example_value for index, example_value in cells.items() if rng.random() > NOISE}
        cells.setdefault(model["index_base"] + rng.randrange(len(features)), None)
        indices = sorted(cells)
        return {"indices": indices, "values": [_perturb_number(cells[index], rng) for index in indices]}
    return {feature["name"]: _generate_cell(feature, example[feature["name"]], rng) for feature in features}


@dataclass(frozen=True)
class Request:
    action: str
    row_indices: list[int]  # Indices into the row pool.
    probabilities: bool
    body: str


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_finite_list(values: Any, expected_length: int) -> bool:
    return isinstance(values, list) and len(values) == expected_length and all(map(_is_finite, values))


class Workload:
    """Pre-serialized requests. They share one pool of rows, so that results for a row can be compared."""

    def __init__(self, model: dict[str, Any], batch_rows: int, seed: int = 0) -> None:
        self._model = model
        self._rng = Random(seed)
        row = generate_row(model, self._rng)
        column_count = len(row) + sum(feature.get("size", 0) for feature in model["features"])
        # Each missing value causes one warning.
        self._missing_value_count = list(row.values()).count(None) if isinstance(row, dict) else 0
        pool_size = min(MAX_POOL_ROWS, max(MAX_POOL_VALUES // column_count, 8))
        self._row_pool = [json.dumps(generate_row(model, self._rng)) for _ in range(pool_size)]
        self._requests: dict[tuple[str, bool], list[Request]] = {}
        for action in ("predict", "decision"):
            for is_batch, row_count in ((False, 1), (True, batch_rows)):
                body_count = min(
                    MAX_BODIES_PER_REQUEST_TYPE, 1 + 4 * MAX_POOL_VALUES // (row_count * column_count)
                )
                self._requests[action, is_batch] = [
                    self._build_request(action, row_count) for _ in range(body_count)
                ]
        self._first_results: dict[tuple[str, str, int], Any] = {}

    def _build_request(self, action: str, row_count: int) -> Request:
        row_indices = self._rng.choices(range(len(self._row_pool)), k=row_count)
        probabilities = action == "predict" and self._model["probabilities"] and self._rng.random() < 0.25
        option = ', "probabilities": true' if probabilities else ""
        body = (
            f'{{"instances": [{",".join(self._row_pool[row_index] for row_index in row_indices)}]{option}}}'
        )
        return Request(action, row_indices, probabilities, body)

    def sample_request(self, action: str, is_batch: bool) -> Request:
        return self._rng.choice(self._requests[action, is_batch])

    def find_response_error(self, request: Request, response: Any) -> str | None:
        """Return why `response` is invalid, or None. Messages omit row details, so Locust groups them."""
        if (
            not isinstance(response, dict)
            or response.get("model") != self._model["name"]
            or not response.get("version")
        ):
            return "the response lacks the model name or version"
        warnings = [
            warning
            for warning in response.get("warnings", ())
            if not any(phrase in warning for phrase in EXPECTED_WARNING_PHRASES)
        ]
        if len(warnings) > self._missing_value_count:
            return "valid rows caused a warning"
        keys = ["predictions" if request.action == "predict" else "decisions"]
        if request.probabilities:
            keys.append("probabilities")
        for key in keys:
            values = response.get(key)
            if not isinstance(values, list) or len(values) != len(request.row_indices):
                return f"the number of {key} differs from the row count"
            for row_index, value in zip(request.row_indices, values, strict=True):
                previous_value = self._first_results.get((response["version"], key, row_index))
                if previous_value is None:
                    if not self._is_valid_output(key, value):
                        return f"one of the {key} is invalid for this model"
                    self._first_results[response["version"], key, row_index] = value
                elif previous_value != value and not _is_close(previous_value, value):
                    return f"one version gave different {key} for one row"
        return None

    def _is_valid_output(self, key: str, value: Any) -> bool:
        classes = self._model["classes"] or []
        if key == "probabilities":
            return _is_finite_list(value, len(classes)) and min(value) >= 0 and abs(sum(value) - 1) < 1e-6
        if key == "decisions":
            return _is_finite_list(value, len(classes)) if len(classes) > 2 else _is_finite(value)
        return _is_finite(value) if self._model["task"] == "regress" else value in (classes or (-1, 1))


def _is_close(first: Any, second: Any) -> bool:
    """Compare with a tolerance, because replicas on different CPUs may round differently."""
    if isinstance(first, list):
        return _is_finite_list(second, len(first)) and all(map(_is_close, first, second, strict=False))
    if isinstance(first, float) and _is_finite(second):
        return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-9)
    return first == second
