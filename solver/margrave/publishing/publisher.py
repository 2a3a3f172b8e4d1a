"""`margrave.publish`, `margrave.history` and `margrave.rollback`."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec.structs import replace

from margrave.errors import InputError, ModelFileError, RefusedError
from margrave.formatting import format_list, format_value
from margrave.io.options import ReadOptions
from margrave.model import Model
from margrave.option_names import reject_unknown_options
from margrave.publishing.checks import (
    DEFAULT_MAX_DROP,
    TEST_SPLIT,
    CheckResults,
    ModelStats,
    Peak,
    PublishThresholds,
    Scores,
    get_recorded_scores,
)
from margrave.publishing.comparison import compare_models
from margrave.publishing.prediction_changes import PredictionChange
from margrave.publishing.schema_compatibility import find_breaking_changes
from margrave.publishing.stores import ConflictError, Location, open_store
from margrave.publishing.versions import MAX_ATTEMPTS, Version, VersionHistory, get_utc_now
from margrave.storage.object_store import download_if_remote
from margrave.training.options import build_read_options

if TYPE_CHECKING:
    from margrave.evaluation.evaluator import Evaluation

type Scorer = Callable[[Model], Evaluation]


class PublishResult(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `publish` or `rollback`."""

    address: str
    live: Version
    previous: Version | None = None  # the version that was replaced
    changed: bool = True
    overridden: tuple[str, ...] = ()  # the check failures that `force` overrode
    notes: tuple[str, ...] = ()
    prediction_change: PredictionChange | None = None  # None if there are no rows to compare the models on

    @property
    def version(self) -> str:
        return self.live.version


@reject_unknown_options
def publish(
    model: Model | Location,
    store: Location,
    *,
    name: str | None = None,
    test: Any = None,
    target: Any = None,
    min_score: float | None = None,
    max_drop: float = DEFAULT_MAX_DROP,
    force: bool = False,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    day_first: bool | None = None,
    sheet: str | None = None,
    index_base: Literal[0, 1] | None = None,
    encoding: str | None = None,
) -> PublishResult:
    """Check a model against the live model in a store, and make it live.

    Args:
        model: A `Model`, or the path or URL of its file.
        store: A directory, or an s3://, gs:// or az:// URL.
        name: The model's name in the store. Defaults to the file's stem; required for a `Model`.
        test: Labeled data, as `evaluate` accepts it, on which both models are scored.
        target: The target of `test`: a column or an array. Defaults to the model's target column.
        min_score: The lowest acceptable value of the primary metric.
        max_drop: The largest acceptable drop from the live model's score, beyond its noise.
        force: Publish even if a check fails.
        separator, decimal, header, day_first, sheet, index_base, encoding: How to read `test`, as in `train`.

    Raises:
        RefusedError: A check failed and `force` is false. The store is unchanged.
    """
    read_options = build_read_options(locals())
    thresholds = PublishThresholds(min_score, max_drop)
    if test is None and (target is not None or read_options != ReadOptions()):
        raise InputError("--target and the read options require --test. Pass --test, or omit them.")
    content, name = _read_model_bytes_and_name(model, name)
    new_model = Model.from_bytes(content, name if isinstance(model, Model) else model)
    model_store = open_store(store)
    with download_if_remote(test) as test_data:
        scorer = (
            None if test is None else cache(partial(_evaluate_test_data, test_data, target, read_options))
        )
        for _ in range(MAX_ATTEMPTS):
            # Another publisher wrote first, so retry against its model.
            with suppress(ConflictError):
                return _check_and_publish(
                    VersionHistory(model_store, name), new_model, content, scorer, thresholds, force
                )
    raise InputError(
        f"Publishing {format_value(name)} to {model_store.address} conflicted with concurrent publishers "
        f"{MAX_ATTEMPTS} times. Try again."
    )


def history(store: Location, name: str | None = None) -> list[Version]:
    """List the versions that a store retains, newest first for each model.

    Args:
        store: A directory, or an s3://, gs:// or az:// URL.
        name: The model to list. Defaults to all models.
    """
    model_store = open_store(store)
    names = sorted(model_store.list_models()) if name is None else [name]
    return [
        entry for model_name in names for entry in _open_existing_history(store, model_name).list_versions()
    ]


def rollback(store: Location, name: str, *, to: str | None = None) -> PublishResult:
    """Make a retained version live again, without running the publish checks.

    Args:
        store: A directory, or an s3://, gs:// or az:// URL.
        name: The model's name in the store.
        to: A version, or a unique prefix of one. Defaults to the version that the live model replaced.
    """
    version_history = _open_existing_history(store, name)
    if to is None and version_history.has_unrecorded_rollback:
        # Complete the interrupted rollback instead of going back another version.
        to = version_history.entries[0].version
    entry = _resolve_rollback_target(version_history, to)
    previous = version_history.entries[0] if version_history.live_model else None
    try:
        if entry is previous:
            if version_history.has_unrecorded_rollback:
                version_history.record_live_version()
            return _build_result(version_history, entry, changed=False)
        model, content = version_history.load_version(entry.version)
        entry = replace(entry, time=get_utc_now(), how="restored", rolled_back=False)
        version_history.activate_version(content, entry)
    except ConflictError:
        raise InputError(
            f"{version_history.address} was replaced during the rollback. Check its history and try again."
        ) from None
    changes = find_breaking_changes(version_history.live_model, model) if version_history.live_model else ()
    return _build_result(version_history, entry, previous=previous, notes=tuple(changes))


def _build_result(version_history: VersionHistory, entry: Version, **result_fields: Any) -> PublishResult:
    return PublishResult(address=version_history.address, live=replace(entry, live=True), **result_fields)


def _read_model_bytes_and_name(model: object, name: str | None) -> tuple[bytes, str]:
    if isinstance(model, Model):
        if name is None:
            raise InputError("name is required when model is a Model instead of a file. Pass name=.")
        return model.to_bytes(), name
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model must be a Model or the path of a model file, not {type(model).__name__}.")
    try:
        with download_if_remote(model) as path:
            return Path(path).expanduser().read_bytes(), Path(model).stem if name is None else name
    except OSError as error:
        raise ModelFileError(f"Cannot read the model {model}: {error.strerror}.") from error


def _evaluate_test_data(test_data: Any, target: Any, read_options: ReadOptions, model: Model) -> Evaluation:
    # Imported lazily: the serving image lacks its dependencies.
    from margrave.evaluation.evaluator import evaluate_data

    return evaluate_data(model, test_data, target, read_options)


def _get_test_scores(evaluation: Evaluation) -> Scores | None:
    scores = evaluation.scores
    values = {name: scores.get(name) for name in (evaluation.primary_metric, *scores)}
    return Scores.from_metrics(TEST_SPLIT, values, scores["baseline"], evaluation.beats_guessing)


def _load_reference_model(version_history: VersionHistory, check_results: CheckResults) -> Model | None:
    """Return the live model or, if it is missing or corrupt, the last version that was live."""
    if version_history.load_error:
        check_results.notes.append(f"The live file could not be loaded: {version_history.load_error}")
    if version_history.live_model:
        return version_history.live_model
    for entry in version_history.entries[:1]:
        with suppress(ModelFileError):
            model, _ = version_history.load_version(entry.version)
            check_results.notes.append(
                f"No model was live, so the checks used the last live version, {entry.version}."
            )
            return model
    check_results.notes.append("There was no live model to compare with.")
    return None


def _compute_model_stats(model: Model, scorer: Scorer | None, is_compatible: bool) -> ModelStats:
    try:
        test_scores = _get_test_scores(scorer(model)) if scorer else None
    except InputError:
        # With incompatible schemas no data may suit both models, and that failure is already recorded.
        if is_compatible:
            raise
        test_scores = None
    return ModelStats(model.summary.rows, get_recorded_scores(model), test_scores)


def _check_and_publish(
    version_history: VersionHistory,
    new_model: Model,
    content: bytes,
    scorer: Scorer | None,
    thresholds: PublishThresholds,
    force: bool,
) -> PublishResult:
    if version_history.live_model and version_history.live_model.version == new_model.version:
        return _build_result(version_history, version_history.entries[0], changed=False)
    check_results = CheckResults()
    live_model = _load_reference_model(version_history, check_results)
    check_results.failures += find_breaking_changes(live_model, new_model) if live_model else ()
    is_compatible = not check_results.failures
    new_stats = _compute_model_stats(new_model, scorer, is_compatible)
    check_results.check_absolute_score(new_model, new_stats, thresholds)
    previous, peak, prediction_change = None, Peak(), None
    if live_model:
        live_stats = _compute_model_stats(live_model, scorer, is_compatible)
        peak = version_history.entries[0].peak
        previous = replace(version_history.entries[0], tested=live_stats.test_scores)
        check_results.check_row_count(new_stats, live_stats, peak)
        if is_compatible:
            live_test, new_test = (scorer(model) if scorer else None for model in (live_model, new_model))
            failures, prediction_change, standard_errors = compare_models(
                live_model, new_model, live_test, new_test, thresholds.max_drop
            )
            check_results.failures += failures
            check_results.check_score_drop(new_stats, live_stats, peak, thresholds, standard_errors)
    if new_model.version in version_history.rolled_back_versions:
        check_results.failures.append(f"Version {new_model.version} was live before, and was rolled back.")
    if check_results.failures and not force:
        raise RefusedError(
            _format_check_failures(
                version_history, new_model, new_stats, previous, check_results.failures, prediction_change
            )
        )
    entry = Version(
        name=version_history.name,
        version=new_model.version,
        time=get_utc_now(),
        how="forced" if check_results.failures else "published",
        rows=new_stats.row_count,
        recorded=new_stats.recorded_scores,
        tested=new_stats.test_scores,
        replaced=previous.version if previous and previous.version != new_model.version else None,
        peak=(Peak() if force else peak).merge_stats(new_stats),
    )
    version_history.activate_version(content, entry)
    overridden, notes = tuple(check_results.failures), tuple(check_results.notes)
    return _build_result(
        version_history,
        entry,
        previous=previous,
        overridden=overridden,
        notes=notes,
        prediction_change=prediction_change,
    )


def _format_check_failures(
    version_history: VersionHistory,
    new_model: Model,
    new_stats: ModelStats,
    live_version: Version | None,
    failures: list[str],
    prediction_change: PredictionChange | None,
) -> str:
    lines = [f"The model was refused, and {version_history.address} is unchanged.", *failures]
    lines.append(f"New:  {new_model.version}, {new_stats.format_summary()}.")
    if live_version:
        lines.append(f"Live: {live_version.version}, {live_version.stats.format_summary()}.")
    if prediction_change:
        lines.append(f"Change: {prediction_change.format_summary()}.")
    return "\n".join([*lines, "Use --force to publish it anyway."])


def _open_existing_history(store: Location, name: str) -> VersionHistory:
    version_history = VersionHistory(open_store(store), name)
    if not (version_history.entries or version_history.load_error):
        names = sorted(version_history.store.list_models())
        available_text = f"It has {format_list(names)}." if names else "It is empty."
        raise InputError(
            f"{version_history.store.address} has no model {format_value(name)}. {available_text}"
        )
    return version_history


def _resolve_rollback_target(version_history: VersionHistory, version_prefix: str | None) -> Version:
    entries = version_history.entries
    if version_prefix is not None:
        matches = [entry for entry in entries if version_prefix and entry.version.startswith(version_prefix)]
    elif version_history.live_model:
        matches = [
            entry for entry in entries if entry.version == entries[0].replaced and not entry.rolled_back
        ]
    else:
        matches = entries[:1]
    if len(matches) == 1:
        return matches[0]
    problem = (
        "no earlier version"
        if version_prefix is None
        else f"{'more than one' if matches else 'no'} version {format_value(version_prefix)}"
    )
    choices = (
        f" Set --to to one of {format_list([entry.version for entry in entries])}."
        if len(entries) > 1
        else ""
    )
    raise InputError(
        f"{version_history.store.address} has {problem} of {format_value(version_history.name)}.{choices}"
    )
