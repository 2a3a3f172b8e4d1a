"""Compare the score that cross-validation reports with the score on later or new rows.

    python -m benchmarks.validation DATA [--only CASE ...] [--max-rows N]

DATA holds tables/NAME-train.csv.gz, tables/NAME-test.csv.gz and asfound/AirQualityUCI.csv. An ordered case
trains on the earliest 70% of the rows, in shuffled order, and tests on the rest. A duplicated case repeats a
fraction of the training rows, and tests on the table's test rows. The score is ROC AUC or R2. LightGBM has default
options, and reports the mean of five shuffled folds.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.metrics import get_scorer
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score

import margrave

TRAINING_FRACTION, FOLD_COUNT = 0.7, 5
AIR_QUALITY_MISSING_VALUE = -200
TIME_COLUMNS = {"hotel": "arrival_date", "flights": "time_hour", "email": "time", "air_quality": "time"}


class Case(NamedTuple):
    train: pd.DataFrame
    test: pd.DataFrame

    @property
    def metric(self) -> str:
        return "roc_auc" if self.train.target.nunique() == 2 else "r2"


class Result(NamedTuple):
    reported_score: float
    test_score: float
    split: str = "shuffle"


def _read_table(data_directory: Path, name: str) -> list[pd.DataFrame]:
    return [pd.read_csv(data_directory / "tables" / f"{name}-{part}.csv.gz") for part in ("train", "test")]


def _read_air_quality(data_directory: Path) -> pd.DataFrame:
    """Return the sensor readings, with the reference analyzer's CO concentration as the target."""
    table = pd.read_csv(
        data_directory / "asfound" / "AirQualityUCI.csv",
        sep=";",
        decimal=",",
        na_values=[AIR_QUALITY_MISSING_VALUE],
    ).dropna(subset=["Date", "CO(GT)"])
    times = pd.to_datetime(table.Date + " " + table.Time, format="%d/%m/%Y %H:%M:%S")
    return table.filter(regex="^(PT08|T$|RH|AH)").assign(time=times.astype(str), target=table["CO(GT)"])


def load_ordered_case(name: str, data_directory: Path, max_rows: int | None) -> Case:
    table = (
        _read_air_quality(data_directory)
        if name == "air_quality"
        else pd.concat(_read_table(data_directory, name), ignore_index=True)
    )
    table = table.sample(frac=1, random_state=0)[:max_rows]
    times = pd.to_datetime(table[TIME_COLUMNS[name]])
    is_early = times <= times.quantile(TRAINING_FRACTION)
    return Case(table[is_early], table[~is_early])


def load_duplicated_case(name: str, fraction: float, data_directory: Path, max_rows: int | None) -> Case:
    train, test = (table[:max_rows] for table in _read_table(data_directory, name))
    duplicates = train.sample(frac=fraction, random_state=0)
    return Case(pd.concat([train, duplicates], ignore_index=True).sample(frac=1, random_state=0), test)


CASE_LOADERS: dict[str, Callable[[Path, int | None], Case]] = {
    **{name: partial(load_ordered_case, name) for name in TIME_COLUMNS},
    **{
        f"{name}_duplicated": partial(load_duplicated_case, name, fraction)
        for name, fraction in {"taxi": 1.0, "lending": 0.3, "churn": 1.0, "concrete": 1.0}.items()
    },
}


def measure_margrave(case: Case, **options: Any) -> Result:
    model = margrave.tune(case.train, **options).model
    summary, test_score = model.summary, margrave.evaluate(model, case.test).scores[case.metric]
    # The search's own metric is reported as a mean over the folds, and the others pooled.
    search = summary.cross_validation
    assert search is not None
    assert summary.validation is not None
    reported_score = search.score if search.metric == case.metric else summary.scores[case.metric].value
    assert reported_score is not None
    return Result(reported_score, test_score, summary.validation.split)


def _encode_for_trees(rows: pd.DataFrame) -> pd.DataFrame:
    """Expand dates into elapsed time, month, weekday and hour, and make other strings categorical."""
    columns = []
    for name, column in rows.items():
        if pd.api.types.is_numeric_dtype(column):
            columns.append(column)
        elif name in TIME_COLUMNS.values():
            times = pd.to_datetime(column)
            elapsed_seconds = (times - times.min()).dt.total_seconds()
            columns += [elapsed_seconds, times.dt.month, times.dt.day_of_week, times.dt.hour]
        else:
            columns.append(column.astype("category"))
    return pd.DataFrame({f"column_{index}": column for index, column in enumerate(columns)})


def measure_lightgbm(case: Case) -> Result:
    rows, training_count = pd.concat(case, ignore_index=True), len(case.train)
    X, y = _encode_for_trees(rows.drop(columns="target")), rows.target
    estimator_class, splitter_class = (
        (LGBMRegressor, KFold) if case.metric == "r2" else (LGBMClassifier, StratifiedKFold)
    )
    estimator, scorer = estimator_class(verbose=-1), get_scorer(case.metric)
    folds = splitter_class(FOLD_COUNT, shuffle=True, random_state=0)
    X_train, y_train = X[:training_count], y[:training_count]
    fold_scores = cross_val_score(estimator, X_train, y_train, cv=folds, scoring=scorer, error_score="raise")
    test_score = scorer(estimator.fit(X_train, y_train), X[training_count:], y[training_count:])
    return Result(fmean(fold_scores), test_score)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA")
    parser.add_argument("--only", nargs="+", choices=CASE_LOADERS, default=CASE_LOADERS)
    parser.add_argument("--max-rows", type=int, metavar="N", help="use at most N rows of each table")
    arguments = parser.parse_args()
    print("Each cell is the reported score, then the score on new rows.\n")
    print(
        '| case | metric | chosen split | `tune` | `split="shuffle"` | LightGBM |\n|---|---|---|---|---|---|'
    )
    for name in arguments.only:
        case = CASE_LOADERS[name](arguments.data_directory, arguments.max_rows)
        results = [measure_margrave(case), measure_margrave(case, split="shuffle"), measure_lightgbm(case)]
        cells = [f"{result.reported_score:.3f} / {result.test_score:.3f}" for result in results]
        print(f"| {' | '.join([name, case.metric, results[0].split, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
