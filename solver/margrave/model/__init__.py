"""Fitted models: stored state, serialization, scoring and explanation. Contains no training code.

The public members of `Model` are the user API. Other packages reach everything else through functions:
`get_scorer`, `get_explainer`, `get_decision_rule`, `get_fields` and `can_explain`.
"""

from margrave.encoding import EncodedRows, Encoder
from margrave.kernels.formula import Kernel
from margrave.model.decision_rule import Output, Outputs
from margrave.model.explain.explanation import Explanation
from margrave.model.input_warnings import InputWarnings
from margrave.model.model import Model, Rows, get_explainer, get_scorer, load
from margrave.model.parts import Scaler, Summary
from margrave.model.scorer import ScoreResult
from margrave.model.state import can_explain, get_decision_rule, get_fields
from margrave.parallel.thread_pool import count_usable_cores

__all__ = [
    "EncodedRows",
    "Encoder",
    "Explanation",
    "InputWarnings",
    "Kernel",
    "Model",
    "Output",
    "Outputs",
    "Rows",
    "Scaler",
    "ScoreResult",
    "Summary",
    "can_explain",
    "count_usable_cores",
    "get_decision_rule",
    "get_explainer",
    "get_fields",
    "get_scorer",
    "load",
]
