"""The record of a model's cross-validation split in its summary."""

from dataclasses import replace

from msgspec import structs

from margrave.dataset import Dataset
from margrave.model import Model
from margrave.model.parts import Validation
from margrave.training.calibration import CALIBRATION_FOLD_COUNT


def attach_validation(model: Model, dataset: Dataset) -> Model:
    """Return `model` with the split of `dataset` in its summary, unless a search recorded other folds."""
    summary, split = model.summary, dataset.split
    if split is None:
        return model
    fold_count = summary.cross_validation.folds if summary.cross_validation else CALIBRATION_FOLD_COUNT
    validation = summary.validation or Validation(split.kind, split.column, fold_count)
    reason = summary.split_reason or (split.reason if validation.split == split.kind else None)
    return replace(model, summary=structs.replace(summary, validation=validation, split_reason=reason))
