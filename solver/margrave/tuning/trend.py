"""The trend of the time column, which a search may drop: later rows all get the last training date's value."""

import numpy as np

from margrave.dataset import Dataset
from margrave.training.fit_options import FitOptions
from margrave.training.preprocessing import TrainingData


def find_trend_column(dataset: Dataset) -> int | None:
    """Return the encoded column that holds the times of a time split, unless it is absent or the only one."""
    split, layout = dataset.split, dataset.encoder.layout
    if split is None or split.kind != "time" or dataset.encoder.width == 1:
        return None
    for index, feature in layout.get_features_of_type("date", "number"):
        if feature.name == split.column and (feature.type == "number" or "trend" in feature.parts):
            return layout.get_column_slice(index).start
    return None


def drop_trend(data: TrainingData, dataset: Dataset, fit_options: FitOptions) -> TrainingData:
    """Return `data` with a scale of 0 for the trend column of `dataset`, if it has one."""
    if (column_index := find_trend_column(dataset)) is None:
        return data
    multipliers = np.ones(data.encoder.width)
    multipliers[column_index] = 0
    return data.rescale_columns(multipliers, fit_options)
