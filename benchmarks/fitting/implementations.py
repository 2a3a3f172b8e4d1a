"""The benchmarked SVM implementations, each with its fastest settings."""

import ctypes
import re
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix, issparse

from benchmarks.cases import Case, to_dense
from benchmarks.fitting.results import MARGRAVE
from benchmarks.fitting.verification import Solution
from margrave.arrays import Array, Matrix

_FOLD_COUNT = 5
_DAAL_SYMBOL_SUFFIXES, _DAAL_AVX2 = ("11getInstanceEv", "8setCpuIdEi"), 4


@dataclass(frozen=True)
class Implementation:
    module: str
    precision: str = "float64"

    @property
    def is_installed(self) -> bool:
        packages = [self.package, "skl2onnx"] if self.package == "onnxruntime" else [self.package]
        return all(map(find_spec, packages))

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def can_fit(self) -> bool:
        return self.package != "onnxruntime"

    def has_estimator(self, case: Case) -> bool:
        return not self.can_fit or hasattr(import_module(self.module), case.estimator)

    def restrict_to_avx2(self) -> None:
        """Call oneDAL's `Environment::setCpuId`, which has no equivalent environment variable."""
        if self.package == "sklearnex":
            import_module(self.module)
            library = ctypes.CDLL(
                re.findall(r"/\S*libonedal_core\S*", Path("/proc/self/maps").read_text())[0]
            )
            get_instance, set_cpu_id = (
                library[f"_ZN4daal8services10interface111Environment{name}"] for name in _DAAL_SYMBOL_SUFFIXES
            )
            get_instance.restype = ctypes.c_void_p
            if set_cpu_id(ctypes.c_void_p(get_instance()), _DAAL_AVX2) != _DAAL_AVX2:
                raise RuntimeError("oneDAL could not be restricted to AVX2")

    def convert_rows(self, rows: Matrix, container: str) -> Any:
        """Convert `rows` to this implementation's precision, in the `container` "dense" or "csr"."""
        if container == "dense":
            return np.ascontiguousarray(to_dense(rows), self.precision)
        matrix = csr_matrix(rows, dtype=self.precision)
        return csr_matrix((matrix.data, matrix.indices.astype("i"), matrix.indptr.astype("i")), matrix.shape)

    def create_estimator(self, case: Case) -> Any:
        cache_options = {} if self.package == MARGRAVE else {"cache_size": case.peer_cache_mb}
        return getattr(import_module(self.module), case.estimator)(**cache_options | case.options)

    def has_fallen_back(self, estimator: Any) -> bool:
        """Return whether intelex delegated the fit of `estimator` to scikit-learn."""
        estimator = getattr(estimator, "best_estimator_", estimator)
        return self.package == "sklearnex" and not hasattr(estimator, "_onedal_estimator")

    def fit(self, case: Case, rows: Any, targets: Array) -> Any:
        """Return a fitted estimator or, for a grid, a search that has refitted its best candidate."""
        if not case.grid:
            return self.create_estimator(case).fit(rows, targets)
        from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold

        folds = (KFold if case.is_regression else StratifiedKFold)(_FOLD_COUNT, shuffle=True, random_state=0)
        task, metric = ("regress", "r2") if case.is_regression else ("classify", "accuracy")
        if self.package == MARGRAVE:
            options = case.options | case.grid
            return import_module(MARGRAVE).tune(
                rows, targets, task=task, folds=folds, metric=metric, scale="none", **options
            )
        search = GridSearchCV(self.create_estimator(case), case.grid, scoring=metric, cv=folds, n_jobs=-1)
        return search.fit(rows, targets)

    def import_solution(self, case: Case, solution: Solution, rows: Any, targets: Array) -> Any:
        """Return an estimator that predicts with `solution`, which another implementation fitted."""
        implementation = self if self.can_fit else IMPLEMENTATIONS["scikit-learn"]
        estimator = implementation.create_estimator(case)
        is_classifier = case.estimator.endswith("SVC")
        # In LIBSVM's sign convention, the first of two classes is positive.
        sign = -1 if is_classifier and len(solution.intercept) == 1 else 1
        dual_coef: Any = solution.dual_coef
        # LIBSVM reads only the stored values, so store the zeros explicitly.
        if issparse(rows):
            dual_coef = csr_matrix(np.ones(dual_coef.shape))
            dual_coef.data[:] = solution.dual_coef.ravel()
        attributes = dict(
            support_=solution.support,
            support_vectors_=rows[solution.support].astype(np.float64),
            _n_support=solution.n_support if is_classifier else solution.n_support.repeat(2),
            _dual_coef_=sign * dual_coef,
            _intercept_=sign * solution.intercept,
            # Set after the private names, which intelex treats as aliases.
            dual_coef_=dual_coef,
            intercept_=solution.intercept,
            _probA=np.empty(0),
            _probB=np.empty(0),
            _effective_probability=False,
            _gamma=solution.gamma,
            _sparse=issparse(rows),
            shape_fit_=rows.shape,
            n_features_in_=rows.shape[1],
            fit_status_=0,
            **({"classes_": np.unique(targets)} if is_classifier else {}),
        )
        for name, value in attributes.items():
            setattr(estimator, name, value)
        return estimator if self.can_fit else OnnxPredictor(estimator, rows[:1])


class OnnxPredictor:
    def __init__(self, estimator: Any, example: Array) -> None:
        import onnxruntime
        import skl2onnx

        options = {"zipmap": False} if hasattr(estimator, "classes_") else None
        graph = skl2onnx.to_onnx(estimator, example, options=options).SerializeToString()
        self._session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        self._output_names = [self._session.get_outputs()[0].name]

    def predict(self, rows: Array) -> Array:
        return self._session.run(self._output_names, {"X": rows})[0]


def compute_density(rows: Matrix) -> float:
    nonzero_count = rows.nnz if isinstance(rows, csr_array) else np.count_nonzero(rows)
    return float(nonzero_count / (rows.shape[0] * rows.shape[1]))


# In run order: peers may import Margrave's solution, and the peer that is usually fastest sets the timeouts
# of the others.
IMPLEMENTATIONS = {
    MARGRAVE: Implementation(MARGRAVE),
    "intelex-float32": Implementation("sklearnex.svm", "float32"),
    "intelex-float64": Implementation("sklearnex.svm"),
    "scikit-learn": Implementation("sklearn.svm"),
    "onnxruntime": Implementation("onnxruntime", "float32"),
}
