"""`margrave publish`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from margrave.cli.options import (
    DEFAULT_READ_OPTIONS,
    CliReadOptions,
    ColumnOption,
    JsonFlag,
    ModelFile,
    to_keywords,
)
from margrave.cli.progress import show_progress
from margrave.cli.summary import build_summary_table
from margrave.cli.terminal import print_json, print_results

if TYPE_CHECKING:
    from margrave.publishing.publisher import PublishResult

StoreAddress = Annotated[str, Parameter(help="A directory, or an s3://, gs:// or az:// URL.")]


def publish(
    model: ModelFile,
    store: StoreAddress,
    /,
    *,
    name: str | None = None,
    test: Annotated[Path | None, Parameter(metavar="DATA")] = None,
    target: ColumnOption = None,
    min_score: float | None = None,
    max_drop: float = 0.02,
    force: bool = False,
    as_json: JsonFlag = False,
    read_options: CliReadOptions = DEFAULT_READ_OPTIONS,
) -> None:
    """Check a model against the live model, and make it live. Exits with code 4 if a check fails.

    Parameters
    ----------
    name
        The name to serve it under; by default, the file's stem.
    test
        Labeled rows that neither model was trained on. Both are scored on them.
    target
        The target column of the test data; by default, the one that the model was trained on.
    min_score
        The lowest acceptable score: accuracy, ROC AUC or balanced accuracy for imbalanced classes, or R2.
    max_drop
        The largest acceptable drop from the live model's score, beyond its noise.
    force
        Publish even if a check fails.
    """
    with show_progress(f"Publishing {model.name}"):
        from margrave.publishing import publisher

        options = {"min_score": min_score, "max_drop": max_drop, "force": force, **to_keywords(read_options)}
        result = publisher.publish(model, store, name=name, test=test, target=target, **options)
    print_publish_result(result, as_json)


def print_publish_result(result: PublishResult, as_json: bool) -> None:
    if as_json:
        from msgspec.structs import asdict

        print_json({"version": result.version} | asdict(result))
        return
    lines = [("Model", result.address)]
    live_title = "Live" if result.changed else "Already live"
    for title, entry in (live_title, result.live), ("Replaced", result.previous):
        lines += [(title, f"{entry.version}: {entry.stats.format_summary()}")] if entry else []
    lines += [("Change", result.prediction_change.format_summary())] if result.prediction_change else []
    lines += [("Overridden", failure) for failure in result.overridden]
    lines += [("Notes", note) for note in result.notes]
    print_results([build_summary_table(lines)])
