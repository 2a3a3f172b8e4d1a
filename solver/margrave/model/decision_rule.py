"""Conversion of subproblem margins to decision values, probabilities and labels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from margrave.arrays import Array, Floats
from margrave.errors import InputError
from margrave.model.class_pairs import list_subproblem_classes
from margrave.model.parts import Task
from margrave.model.probabilities import compute_class_probabilities
from margrave.model.voting import certify_winners, compute_class_scores

Output = Literal["predict", "decision", "pairwise", "probabilities", "margins"]
Outputs = tuple[Output, ...]

UNDECIDED = -2  # the outcome of a row that screening could not certify
_NOVELTY_LABELS = np.array([-1, 1])
# searchsorted on this array maps a sign to 0 or 1 in one call; a comparison would also need a cast.
_ZERO = np.zeros(1)


@dataclass(frozen=True, eq=False)
class DecisionRule:
    """Maps margins of shape (row_count, subproblem_count) to a model's outputs.

    An outcome is a prediction before label lookup: a class index, a regression value, or 1 (normal) and
    -1 (novel).
    """

    task: Task
    labels: Array
    is_one_vs_one: bool
    platt: Floats | None
    is_calibrated: bool
    threshold: float | None
    positive_index: int  # in `labels`

    @cached_property
    def subproblem_classes(self) -> list[tuple[int, int | None]]:
        """Each subproblem's (positive, negative) class indices. None is "the rest" in one-vs-rest."""
        return list_subproblem_classes(len(self.labels), "ovo" if self.is_one_vs_one else "ovr")

    @cached_property
    def outputs(self) -> Outputs:
        """The output names that users can request."""
        base_outputs: Outputs = ("predict", "decision", "pairwise")
        return base_outputs if self.platt is None else (*base_outputs, "probabilities")

    def check_outputs(self, outputs: Outputs) -> None:
        """Raise InputError unless every entry of `outputs` is supported."""
        for output in outputs:
            if output == "probabilities" and self.platt is None:
                raise InputError(
                    "This model has no probabilities. Train a classifier with --probability (probability=True)."
                )
            if output not in self.outputs and output != "margins":
                raise InputError(f"Unknown output {output!r}. Choose from {', '.join(self.outputs)}.")

    @property
    def is_sign_based(self) -> bool:
        """Whether outcomes depend only on the margins' signs and order, so that float32 often suffices."""
        return self.task != "regress" and self.threshold is None and not self.is_calibrated

    def compute_decisions(self, margins: Floats) -> Floats:
        """Return shape (row_count,) for one subproblem, else (row_count, class_count) class scores."""
        if margins.shape[1] == 1:
            return margins[:, 0]
        return compute_class_scores(margins, len(self.labels)) if self.is_one_vs_one else margins

    def compute_probabilities(self, margins: Floats) -> Floats:
        """Return class probabilities of shape (row_count, class_count). Requires `platt`."""
        assert self.platt is not None
        use_coupling = self.is_one_vs_one and not self.is_calibrated
        scores = margins if use_coupling or margins.shape[1] == 1 else self.compute_decisions(margins)
        return compute_class_probabilities(scores, self.platt, len(self.labels), use_coupling)

    def compute_outcomes(self, margins: Floats) -> Array:
        if self.threshold is not None:
            positive_mask = self.compute_probabilities(margins)[:, self.positive_index] >= self.threshold
            return np.where(positive_mask, self.positive_index, 1 - self.positive_index)
        decisions = (
            self.compute_probabilities(margins) if self.is_calibrated else self.compute_decisions(margins)
        )
        if self.task == "regress":
            return decisions
        if self.task == "novelty":
            return _NOVELTY_LABELS[_ZERO.searchsorted(decisions, "right")]
        return _ZERO.searchsorted(decisions) if decisions.ndim == 1 else decisions.argmax(axis=1)

    def certify_outcomes(self, margins: Floats, error_bounds: Floats) -> tuple[Array, Array]:
        """Return the outcomes of estimated margins, and a mask of those that hold anywhere within the bounds.

        `margins` and `error_bounds` have shape (subproblem_count, row_count).
        """
        with np.errstate(invalid="ignore"):
            if len(margins) == 1:
                outcomes = self.compute_outcomes(margins.T)
                certified_mask = np.abs(margins[0]) > error_bounds[0]
            elif self.is_one_vs_one:
                outcomes, certified_mask = certify_winners(margins.T, len(self.labels), error_bounds)
            else:
                contender_mask = margins + error_bounds >= (margins - error_bounds).max(axis=0)
                outcomes, certified_mask = margins.argmax(axis=0), contender_mask.sum(axis=0) == 1
            return outcomes, certified_mask

    def decode_labels(self, outcomes: Array) -> Array:
        """Map class indices to labels. Regression and novelty outcomes are returned unchanged."""
        return self.labels[outcomes] if self.task == "classify" else outcomes

    def compute_outputs(self, margins: Floats, outputs: Outputs) -> tuple[list[Array], Array | None]:
        """Return one array per entry of `outputs`, and the outcomes (None unless "predict" is requested)."""
        arrays, outcomes = [], None
        for output in outputs:
            if output == "predict":
                outcomes = self.compute_outcomes(margins)
                arrays.append(self.decode_labels(outcomes))
            elif output == "probabilities":
                arrays.append(self.compute_probabilities(margins))
            elif output == "margins" or (output == "pairwise" and margins.shape[1] > 1):
                arrays.append(margins)
            else:
                arrays.append(self.compute_decisions(margins))
        return arrays, outcomes
