"""Loading pickles that earlier releases wrote, which name classes and functions by their former modules."""

import sys
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

# Former module -> former name -> current location, both relative to `margrave`. The modules no longer exist.
MOVED_NAMES = {
    "dataset.assembly": {"Dataset": "dataset.dataset:Dataset"},
    "estimators.own_kernel": {"FunctionModel": "estimators.callable_kernel:CallableKernelModel"},
    "evaluation.answers": {"Answers": "evaluation.predictions:Predictions"},
    "evaluation.evaluating": {"Evaluation": "evaluation.evaluator:Evaluation"},
    "evaluation.formulas": {
        "accuracy": "metrics.formulas:compute_accuracy",
        "average_precision": "metrics.formulas:compute_average_precision",
        "balanced_accuracy": "metrics.formulas:compute_balanced_accuracy",
        "likelihood_ratio": "metrics.formulas:compute_likelihood_ratio",
        "log_loss": "metrics.formulas:compute_log_loss",
        "mae": "metrics.formulas:compute_mae",
        "mean_roc_auc": "metrics.formulas:compute_multiclass_roc_auc",
        "mse": "metrics.formulas:compute_mse",
        "r2": "metrics.formulas:compute_r2",
        "ratio": "metrics.formulas:compute_ratio_metric",
        "rmse": "metrics.formulas:compute_rmse",
        "roc_auc": "metrics.formulas:compute_roc_auc",
    },
    "evaluation.metrics": {
        "Metric": "metrics.scorers:Metric",
        "_mean_over": "metrics.scorers:_average_auc_over_classes",
        "_negated": "metrics.scorers:_negate_score",
        "_through_scorer": "metrics.scorers:_call_sklearn_scorer",
        "_with_classes": "metrics.scorers:_call_sklearn_metric",
    },
    "model.encoding.encoder": {"Encoder": "encoding.encoder:Encoder"},
    "model.encoding.features": {"Feature": "encoding.features:Feature"},
    "model.encoding.layout": {"Feature": "encoding.features:Feature"},
    "model.encoding.text": {"Tfidf": "encoding.text:Tfidf"},
    "model.explaining.explanation": {"Explanation": "model.explain.explanation:Explanation"},
    "model.scoring": {"Scored": "model.scorer:ScoreResult"},
    "publishing.operations": {"Switch": "publishing.publisher:PublishResult"},
    "training.fitting": {"Fit": "training.model_assembly:FitResult"},
    "training.settings": {"Settings": "training.fit_options:FitOptions"},
    "tuning.adjusting": {"Adjustment": "tuning.adjustment:Adjustment"},
    "tuning.folds": {"Fold": "dataset.splits:Fold"},
    "tuning.grid": {"Cell": "tuning.parameter_grid:Candidate"},
    "tuning.plan": {"Rules": "tuning.search_config:ScoringConfig"},
    "tuning.recipe": {"Recipe": "tuning.refit:RefitConfig"},
    "tuning.rounds": {"Outcome": "tuning.cross_validation:CandidateResult"},
    "tuning.workspace": {"Workspace": "tuning.search_context:SearchContext"},
}


class _MigrationFinder:
    """An import finder and loader that creates each former module, and its parent packages, on demand."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if not any(f"margrave.{module}.".startswith(f"{name}.") for module in MOVED_NAMES):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        """Use the default module type."""

    def exec_module(self, module: ModuleType) -> None:
        for name, location in MOVED_NAMES.get(module.__name__.removeprefix("margrave."), {}).items():
            setattr(module, name, resolve_name(f"margrave.{location}"))


def install_migration_finder() -> None:
    """Append the finder, so that it is consulted only for modules that do not exist."""
    sys.meta_path.append(_MigrationFinder())
