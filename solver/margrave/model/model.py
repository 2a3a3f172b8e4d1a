"""The public, immutable Model class, and the accessors through which other packages reach its internals."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from numpy.typing import ArrayLike
from scipy.sparse import sparray, spmatrix

from margrave.arrays import Array, Floats
from margrave.encoding import EncodedRows
from margrave.errors import InputError, ModelFileError, RowError
from margrave.model import file_format
from margrave.model.decision_rule import Outputs
from margrave.model.explain.explainer import Explainer
from margrave.model.explain.explanation import Explanation
from margrave.model.scorer import PREDICT_ONLY, Scorer, ScoreResult
from margrave.model.state import ModelState, get_fields
from margrave.storage.atomic_write import write_atomically

type FilePath = str | os.PathLike[str]
# ArrayLike includes pandas and polars data frames.
type Rows = (
    FilePath | ArrayLike | sparray | spmatrix | Sequence[Mapping[str, Any] | Sequence[Any]] | EncodedRows
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(ModelState):
    """A fitted SVM: support vectors, dual coefficients (`alphas`), biases, a scaler and a feature encoder.

    Instances are immutable and thread-safe. To change a field, pass a new value to `dataclasses.replace`.
    `ModelState` documents the fields.
    """

    def __repr__(self) -> str:
        return f"<margrave.Model: {self.task}, {self.kernel.name}, {self.alphas.shape[1]} support vectors>"

    def predict(self, rows: Rows, *, encoding: str | None = None) -> Array:
        """Predict the target of each row.

        Args:
            rows: Unencoded rows: a file path, data frame, list of dicts, 2-D array or sparse matrix.
            encoding: The character encoding of a text file, such as "shift_jis". None detects it.

        Returns:
            Shape (row_count,): class labels, regression values in the target's units, or, for novelty
            detection, 1 (normal) and -1 (novel).

        Raises:
            RowError: A row cannot be scored.
        """
        return self.score(rows, count_out_of_support=False, encoding=encoding).arrays[0]

    def decision(self, rows: Rows, pairwise: bool = False, *, encoding: str | None = None) -> Floats:
        """Compute the decision function.

        Args:
            rows: As for `predict`.
            pairwise: With more than two classes, return the raw subproblem margins instead of class scores.
            encoding: As for `predict`.

        Returns:
            Shape (row_count,) for regression, novelty detection or two classes (positive for `classes[1]`).
            Otherwise (row_count, class_count), or (row_count, subproblem_count) in scikit-learn's order if
            `pairwise`.
        """
        return self.score(
            rows, ("pairwise" if pairwise else "decision",), count_out_of_support=False, encoding=encoding
        ).arrays[0]

    def probabilities(self, rows: Rows, *, encoding: str | None = None) -> Floats:
        """Compute class probabilities.

        Args:
            rows: As for `predict`.
            encoding: As for `predict`.

        Returns:
            Shape (row_count, class_count), with columns in the order of `classes`.

        Raises:
            InputError: The model was not trained with `probability=True`.
        """
        return self.score(rows, ("probabilities",), count_out_of_support=False, encoding=encoding).arrays[0]

    def score(
        self,
        rows: Rows,
        outputs: Outputs = PREDICT_ONLY,
        threads: int | None = None,
        count_out_of_support: bool = True,
        *,
        encoding: str | None = None,
    ) -> ScoreResult:
        """Compute several outputs in one pass over the rows.

        A row's result is bitwise identical in any batch and with any thread count.

        Args:
            rows: As for `predict`, or `EncodedRows`.
            outputs: A tuple of "predict", "decision", "pairwise" and "probabilities".
            threads: The maximum thread count. None allows all usable cores.
            count_out_of_support: Whether to count, in `.far`, the rows that are far from every support vector.
            encoding: As for `predict`.

        Returns:
            A `ScoreResult` whose `arrays` has one array per entry of `outputs`.

        Raises:
            InputError: The model does not support one of `outputs`.
            RowError: A row cannot be scored.
        """
        if outputs is not PREDICT_ONLY:
            self._decision_rule.check_outputs(outputs)
        scorer = self._scorer
        if (margins := scorer.try_fast_margins(rows)) is not None:
            return scorer.postprocess_margins(margins, outputs, count_out_of_support)
        encoded = self._ensure_encoded(rows, encoding)
        result = scorer.score(encoded.matrix, outputs, threads, count_out_of_support)
        if encoded.has_warnings:
            return result._replace(
                filled=encoded.filled, unseen=encoded.unseen, out_of_range=encoded.out_of_range
            )
        return result

    def explain(
        self,
        rows: Rows,
        background: Rows | None = None,
        threads: int | None = None,
        *,
        encoding: str | None = None,
    ) -> Explanation:
        """Compute each feature's exact interventional Shapley value for each row's decision value.

        Args:
            rows: As for `predict`.
            background: Unencoded reference rows. None uses the synthetic background that the model stores.
            threads: The maximum thread count. None allows all usable cores.
            encoding: As for `predict`. It applies to `background` too.

        Returns:
            An `Explanation` whose `values` has shape (row_count, feature_count).

        Raises:
            InputError: The kernel has no exact explanation, or `background` is empty or invalid.
        """
        return get_explainer(self, background, encoding).explain(
            self._ensure_encoded(rows, encoding), threads
        )

    def _ensure_encoded(self, rows: Rows, encoding: str | None) -> EncodedRows:
        return rows if type(rows) is EncodedRows else self.encoder.encode(rows, encoding)

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self, self._scorer)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self)

    def save(self, path: FilePath) -> None:
        """Write the model file atomically.

        Args:
            path: The destination. An existing file is replaced.
        """
        with write_atomically(path) as output_file:
            output_file.write(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Return the content of the model file, as `save` writes it."""
        return self.__dict__.get("_legacy_file_content") or file_format.serialize_model(get_fields(self))

    @classmethod
    def from_bytes(cls, content: bytes, source: FilePath = "the model") -> Self:
        """Load a model from the content of a model file.

        Args:
            content: The bytes that `to_bytes` returned or `save` wrote.
            source: The name of `content` in error messages.

        Raises:
            ModelFileError: `content` is corrupt, is not a model file, or has a newer format version.
        """
        model = cls.__new__(cls)
        model._load_bytes(content, source)
        return model

    @cached_property
    def version(self) -> str:
        """The first 12 hex digits of the SHA-256 digest of the model file."""
        return file_format.compute_version(self.to_bytes())

    def _load_bytes(self, content: bytes, source: FilePath) -> None:
        if file_error := file_format.find_file_error(content):
            raise ModelFileError(f"{source} {file_error}")
        try:
            ModelState.__init__(self, **file_format.deserialize_model(content))
        except InputError as error:
            raise ModelFileError(f"{source} is damaged: {error}") from error
        self.__dict__["version"] = file_format.compute_version(content)
        # Serializing again in the current format would change `version`.
        if not file_format.has_current_format(content):
            self.__dict__["_legacy_file_content"] = content

    def __getstate__(self) -> dict[str, Any]:
        """Return the model file's bytes and any subclass fields, so pickles reference no internal class."""
        subclass_fields = fields(self)[len(fields(ModelState)) :]
        try:
            state = {"file": self.to_bytes()}
        except UnicodeEncodeError:  # A label or name has a lone surrogate, which JSON cannot encode.
            state = get_fields(self)
        return state | {
            subclass_field.name: getattr(self, subclass_field.name) for subclass_field in subclass_fields
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "file" in state:
            self._load_bytes(state.pop("file"), "the pickled model")
            self.__dict__.update(state)
        else:  # The fields themselves, which is how the first release pickled every model.
            type(self).__init__(self, **state)


def get_scorer(model: Model) -> Scorer:
    """Return the cached Scorer of `model`, which takes encoded rows and estimates the cost of scoring."""
    return model._scorer


def get_explainer(model: Model, background: Rows | None = None, encoding: str | None = None) -> Explainer:
    """Return an Explainer to reuse for many batches of `EncodedRows`. The default one is cached.

    Raises:
        InputError: The kernel has no exact explanation, or `background` is empty or invalid.
    """
    if background is None:
        return model._explainer
    try:
        return Explainer(model, model._scorer, model._ensure_encoded(background, encoding).matrix)
    except RowError as error:
        raise InputError(f"In the background: {error}") from error


def load(path: FilePath) -> Model:
    """Load a model file.

    Args:
        path: A file written by `Model.save` or the command line.

    Raises:
        ModelFileError: The file is unreadable, corrupt, not a model file, or has a newer format version.
    """
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise ModelFileError(f"cannot read the model {path}: {error.strerror}") from error
    return Model.from_bytes(content, path)


def resolve_model(model: object) -> Model:
    """Return `model` if it is a Model, or load it if it is a path. Raise InputError otherwise."""
    if isinstance(model, str | os.PathLike):
        return load(model)
    if not isinstance(model, Model):
        raise InputError(
            f"A {type(model).__name__} is not a Model. Give a model or its file; "
            "margrave.from_sklearn turns a fitted estimator into one."
        )
    return model
