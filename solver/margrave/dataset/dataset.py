"""`Dataset`: the result of loading, and the input of every fit."""

from dataclasses import dataclass, field

import numpy as np

from margrave.arrays import Array, Floats, Matrix
from margrave.dataset.labels import Labels
from margrave.dataset.split import Split
from margrave.encoding import Encoder
from margrave.model.parts import Label, Task


@dataclass(frozen=True)
class Dataset:
    """Encoded training data, before imputation and scaling.

    NaN in `matrix` is a missing value. `targets` are indices into `classes`, regression targets, or None for
    novelty detection. `left_out` maps each excluded column to the reason for its exclusion.
    """

    matrix: Matrix
    encoder: Encoder
    task: Task
    targets: Array | None
    classes: tuple[Label, ...] | None = None
    target_name: str | None = None
    weights: Floats | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # Novelty detection only: the labels of a target column or array. Fitting does not use them.
    labels: Labels | None = None
    # None is a shuffled split.
    split: Split | None = None

    def get_sample_weights(self) -> Floats:
        return np.ones(self.matrix.shape[0]) if self.weights is None else self.weights
