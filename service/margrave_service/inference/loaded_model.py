"""One loaded version of a model, with its operations, metrics and public metadata."""

from functools import lru_cache, partial
from typing import Any

from margrave.encoding import EncodedRows, Feature
from margrave.model import InputWarnings, Model, can_explain, get_decision_rule, get_scorer
from margrave_service.inference.operations import ExplainOperation, ScoreOperation
from margrave_service.metrics import Metrics, ModelMetrics

OPERATION_CACHE_SIZE = 32


class LoadedModel:
    """A warmed-up model. Each request uses one instance throughout, so a reload cannot change its model."""

    def __init__(self, name: str, model: Model, metrics: Metrics) -> None:
        self.name = name
        self.model = model
        self.version = model.version
        self.outputs = get_decision_rule(model).outputs
        self.can_explain = can_explain(model)
        # Keyed by body type, and populated by the protocol layer.
        self.decoders: dict[type, Any] = {}
        # The only source of training data for responses. It omits values that could identify a person.
        self.public_schema = model.encoder.build_public_schema(model.support_vectors)
        get_scorer(model).warm_up()
        # Scoring a row validates the model before it is activated, and gives each output's shape and dtype.
        example_rows = [model.encoder.get_example()]
        arrays = model.score(example_rows, self.outputs, threads=1).arrays
        sample_explanation = model.explain(example_rows, threads=1) if self.can_explain else None
        self.sample_outputs = dict(zip(self.outputs, arrays, strict=True))
        self.metrics = ModelMetrics(metrics, name, model)
        self.get_score_operation = lru_cache(OPERATION_CACHE_SIZE)(
            partial(ScoreOperation, model, self.metrics, self.sample_outputs)
        )
        self.get_explain_operation = lru_cache(OPERATION_CACHE_SIZE)(
            partial(ExplainOperation, model, self.metrics, sample_explanation)
        )

    def report_input_warnings(self, chunks: list[EncodedRows]) -> list[str]:
        """Count the imputed values and unseen categories of `chunks`, and return the warning messages."""
        warnings = InputWarnings(*chunks, encoder=self.model.encoder)
        self.metrics.record_input_warnings(warnings.missing_counts, warnings.unseen_counts)
        return warnings.format_by_field()

    def get_summary(self) -> dict[str, Any]:
        return {"name": self.name, "version": self.version, "task": self.model.task}

    def describe_features(self, max_count: int | None = None) -> list[dict[str, Any]]:
        return list(
            map(
                _describe_feature,
                self.public_schema.features[:max_count],
                self.model.encoder.features,
                strict=False,
            )
        )

    def build_description(self) -> dict[str, Any]:
        """Return the /model response. Support vectors are training rows, so only their count is included."""
        model = self.model
        return self.get_summary() | {
            "kernel": model.kernel.name,
            "classes": model.classes,
            "positive": model.positive,
            "target": model.target_name,
            "probabilities": "probabilities" in self.outputs,
            "explanations": self.can_explain,
            "support_vectors": model.support_vectors.shape[0],
            "sparse": model.encoder.sparse,
            "index_base": model.encoder.index_base,
            "example": self.public_schema.example,
            "features": self.describe_features(),
        }


def _describe_feature(public_feature: Feature, full_feature: Feature) -> dict[str, Any]:
    description: dict[str, Any] = {"name": public_feature.name, "type": public_feature.type}
    if public_feature.type == "category":
        description["categories"] = public_feature.categories
        category_count = len(full_feature.categories) + len(full_feature.rare)
        if unlisted_count := category_count - len(public_feature.categories):
            description["unlisted_categories"] = unlisted_count
    elif public_feature.type == "vector":
        description["size"] = public_feature.size
    return description
