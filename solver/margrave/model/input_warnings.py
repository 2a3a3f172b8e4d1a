"""Counts of input anomalies, accumulated over scored batches and formatted as warning messages."""

from collections import Counter

from margrave.encoding import EncodedRows, Encoder
from margrave.formatting import format_count
from margrave.model.explain.explanation import Explanation
from margrave.model.scorer import ScoreResult

_MAX_MESSAGES, _MAX_LISTED_FEATURES = 20, 12
_CLIPPING_DESCRIPTION = "so the trend is not extrapolated"


class InputWarnings:
    """Accumulates the counts of missing, unseen and out-of-range values, and of out-of-support rows."""

    def __init__(
        self, *batches: ScoreResult | Explanation | EncodedRows, encoder: Encoder | None = None
    ) -> None:
        """`encoder` identifies the text features, whose unseen values get a message of their own."""
        self._encoder = encoder
        self.missing_counts: Counter[str] = Counter()
        self.unseen_counts: Counter[str] = Counter()
        self.out_of_range_counts: Counter[str] = Counter()
        self.out_of_support_count = 0
        for batch in batches:
            self.add_batch(batch)

    def add_batch(self, batch: ScoreResult | Explanation | EncodedRows) -> None:
        self.missing_counts.update(batch.filled)
        self.unseen_counts.update(batch.unseen)
        self.out_of_range_counts.update(batch.out_of_range)
        self.out_of_support_count += 0 if isinstance(batch, EncodedRows) else batch.far

    def _split_unseen_counts(self) -> tuple[Counter[str], Counter[str]]:
        """Return `unseen_counts` split into the category features' and the text features'."""
        features = self._encoder.layout.block_features if self._encoder else []
        text_counts = Counter(
            {
                feature.name: self.unseen_counts[feature.name]
                for _, feature in features
                if feature.name in self.unseen_counts
            }
        )
        return self.unseen_counts - text_counts, text_counts

    def format_by_field(self) -> list[str]:
        """Return one message per field that had missing, unseen or out-of-range values."""
        category_counts, text_counts = self._split_unseen_counts()
        messages = [
            f"Field {name!r}: {anomaly} in {format_count(count, 'row')}, {treatment}."
            for counts, anomaly, treatment in (
                (category_counts, "unseen category", "encoded as none of the known categories"),
                (text_counts, "only unseen words", "encoded as an empty text"),
                (self.missing_counts, "missing value", "imputed as in training"),
                (self.out_of_range_counts, "date outside the training range", _CLIPPING_DESCRIPTION),
            )
            for name, count in counts.items()
        ]
        if len(messages) > _MAX_MESSAGES:
            messages[_MAX_MESSAGES:] = [f"And {len(messages) - _MAX_MESSAGES} more fields."]
        return messages

    def format_totals(self) -> list[str]:
        """Return one message per type of anomaly."""
        category_counts, text_counts = self._split_unseen_counts()
        messages = [
            f"{template.format(format_count(counts.total(), 'cell'))}: {_format_top_counts(counts)}."
            for counts, template in (
                (self.missing_counts, "Imputed {} with a missing value"),
                (category_counts, "Found {} with a category unseen in training"),
                (text_counts, "Found {} with only words unseen in training, encoded as empty text"),
                (
                    self.out_of_range_counts,
                    "Found {} with a date outside the training range, " + _CLIPPING_DESCRIPTION,
                ),
            )
            if counts
        ]
        if self.out_of_support_count:
            messages.append(
                f"{format_count(self.out_of_support_count, 'row')} far from every support vector "
                "had only the bias as decision value. Check the columns' units."
            )
        return messages


def _format_top_counts(counts: Counter[str]) -> str:
    suffix = f" and {len(counts) - _MAX_LISTED_FEATURES:,} more" if len(counts) > _MAX_LISTED_FEATURES else ""
    return (
        ", ".join(f"{name} ({count:,})" for name, count in counts.most_common(_MAX_LISTED_FEATURES)) + suffix
    )
