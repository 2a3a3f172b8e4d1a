"""The options that select and type the columns of training data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from margrave.choices import SplitChoice
from margrave.io.options import ReadOptions
from margrave.model.parts import Task


@dataclass(frozen=True)
class DatasetOptions:
    """The caller's options for `load_dataset`.

    `target`, `weight`, `group` and `time` are each a column or an array.
    """

    target: Any
    task: Task | None
    weight: Any
    group: Any
    drop: list[str | int]
    # The columns passed to --categorical, --numeric, --text and --date, by option name.
    columns_by_type: dict[str, list[str | int]]
    read_options: ReadOptions
    # "group" or "time" whenever the option of that name is set.
    split: SplitChoice = "auto"
    time: Any = None

    @property
    def referenced_columns(self) -> list[str | int]:
        typed_columns = [
            column for option in ("categorical", "text", "date") for column in self.columns_by_type[option]
        ]
        return [
            *filter(is_column_selector, (self.target, self.weight, self.group, self.time)),
            *self.drop,
            *typed_columns,
        ]


def is_column_selector(value: Any) -> bool:
    """Return whether `value` is a column name or number, rather than an array."""
    return isinstance(value, str | int | np.integer)
