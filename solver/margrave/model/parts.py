"""Record types for the components of a model."""

from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from margrave.arrays import Floats, Matrix

Task = Literal["classify", "regress", "novelty"]
Multiclass = Literal["ovo", "ovr"]
Scaling = Literal["standard", "minmax", "none"]
DataSplit = Literal["training", "out-of-fold", "held-out"]
Label = str | bool | int | float


class Scaler(NamedTuple):
    """A per-column affine transform: the kernel's input is (x - offset) * scale."""

    method: Scaling
    offset: Floats
    scale: Floats

    @classmethod
    def make_identity(cls, column_count: int) -> Scaler:
        return cls("none", np.zeros(column_count), np.ones(column_count))

    def pad_to(self, column_count: int) -> Scaler:
        """Return a scaler for at least `column_count` columns. Columns unseen in training are unscaled."""
        padding = 0, max(column_count - len(self.scale), 0)
        return Scaler(
            self.method, np.pad(self.offset, padding), np.pad(self.scale, padding, constant_values=1)
        )


class Background(NamedTuple):
    """The encoded reference rows of Shapley explanations."""

    rows: Matrix
    weights: Floats  # shape (row_count,); sums to 1


class Distributions(NamedTuple):
    """The training rows' histograms: the reference for drift detection."""

    edges: Floats  # shape (monitored features, edges)
    counts: Floats  # shape (monitored features, bins)
    features: Floats  # the monitored features' indices, ascending
    # Each has shape (monitored subproblems, edges). Without drift, the CDF of new rows' margins at an edge
    # lies between `least_shares` and `most_shares`.
    margin_edges: Floats
    least_shares: Floats
    most_shares: Floats
    # For date-ordered training rows, one row per monitored feature and then per monitored subproblem: the minimum
    # mean, maximum mean and minimum standard deviation of a period, then each bin's maximum fraction of one.
    # A feature that does not vary between periods has zeros.
    period_limits: Floats | None = None


class CrossValidation(msgspec.Struct, frozen=True):
    """A cross-validated score. `spread` is its standard deviation over the folds."""

    metric: str
    score: float
    spread: float
    folds: int


class Validation(msgspec.Struct, frozen=True):
    """The folds behind a model's out-of-fold scores. "custom" folds were passed by the caller."""

    split: Literal["shuffle", "group", "time", "custom"]
    column: str | None  # None for a shuffle, for duplicate rows, and for groups or times passed as an array
    folds: int


class RecordedSearch(msgspec.Struct, frozen=True):
    """What a refit needs of a search, beyond the options of `train`."""

    is_automatic: bool
    metric: str | None  # None is the default metric
    folds: int | None  # the requested fold count; None for custom folds
    relevance_iterations: int | None = None
    trend: bool | None = None


class RecordedOptions(msgspec.Struct, frozen=True):
    """The options that a model was trained or tuned with, for `train(options_from=...)`."""

    keywords: dict[str, Any]  # of `train`, omitting those that are None; a hard margin's C is "inf"
    array_names: tuple[str, ...] = ()  # the options that were arrays, which are not stored
    search: RecordedSearch | None = None


class Score(msgspec.Struct, frozen=True):
    """A metric's value and baseline. Each is None where the metric is undefined for the rows."""

    value: float | None
    baseline: float | None = None  # the score of a constant predictor


class Approximation(msgspec.Struct, frozen=True, kw_only=True):
    """A comparison of a reduced-set model with the exact model, on holdout rows."""

    metric: str
    held_out_rows: int
    score: float | None = None
    # None, like `loss` and `agreement`, if no exact model was fitted.
    exact_vectors: int | None = None
    # the sample size, if the exact model was fitted to a sample
    exact_rows: int | None = None
    loss: float | None = None
    agreement: float | None = None
    # (vector count, score) for each size evaluated
    curve: tuple[tuple[int, float], ...] = ()


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """Training metadata. Prediction does not use it, and most fields are unset in an imported model."""

    formulation: str = ""
    # C, nu, epsilon and tol. A C of None means a hard margin.
    parameters: dict[str, float | None] = {}
    class_weights: tuple[float, ...] = ()  # by class; empty if unweighted
    rows: int | None = None
    converged: bool | None = None
    kkt_gap: float | None = None
    objective: float | None = None  # the dual objective, if there is only one subproblem
    margin: float | None = None  # 1 / |w|, the minimum over the subproblems
    tube: float | None = None  # epsilon-SVR's epsilon, in the target's units
    free_vectors: tuple[int, ...] = ()  # per class, or a single count
    # per class: vectors at their upper bound in any subproblem
    bound_vectors: tuple[int, ...] = ()
    # Whether the model stores one weight vector per subproblem instead of the support vectors counted above.
    weight_vectors: bool = False
    left_out: dict[str, str] = {}  # excluded column name: reason
    notes: tuple[str, ...] = ()
    # High-priority messages, such as that the model does not beat the baseline.
    warnings: tuple[str, ...] = ()
    cross_validation: CrossValidation | None = None
    scores: dict[str, Score] = {}  # by metric name; the primary metric is first
    scored_on: DataSplit | Literal["out of fold", "held out"] | None = (
        None  # always a DataSplit once constructed
    )
    beats_guessing: bool | None = None
    relevance: dict[str, float] = {}  # feature name: weight
    # Hyperparameter name: the value that tuning selected.
    chosen: dict[str, str | bool | int | float | None] = {}
    approximation: Approximation | None = None
    validation: Validation | None = None
    split_reason: str | None = None  # why `validation.split` was chosen
    class_rows: tuple[int, ...] | None = None  # training rows per class
    options: RecordedOptions | None = None

    def __post_init__(self) -> None:
        if self.scored_on:
            msgspec.structs.force_setattr(self, "scored_on", normalize_split_name(self.scored_on))


def normalize_split_name(split: str) -> str:
    """Return `split` hyphenated. Earlier releases stored "held out" and "out of fold"."""
    return split.replace(" ", "-")
