"""Pickle compatibility. The stored pickles come from the first release, fitted on random data.

Never regenerate them.
"""

import copy
import json
import pickle
import pickletools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array, issparse

from fit_helpers import fit_unscaled, make_noisy_problem

PICKLE_DIRECTORY = Path(__file__).with_name("first_release_pickles")
EXPECTED = json.loads((PICKLE_DIRECTORY / "expected.json").read_text())


def assert_matches(actual, expected):
    actual = actual.toarray() if issparse(actual) else np.asarray(actual)
    if actual.dtype.kind == "f" and actual.size:
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)
    else:
        assert actual.tolist() == expected


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", EXPECTED)
def test_first_release_pickle_reproduces_recorded_outputs(name):
    original, expected = pickle.loads((PICKLE_DIRECTORY / f"{name}.pickle").read_bytes()), EXPECTED[name]
    for loaded in original, pickle.loads(pickle.dumps(original)):
        for method, expected_outputs in expected["methods"].items():
            assert_matches(getattr(loaded, method)(expected["rows"]), expected_outputs)
        for attribute, value in expected["attributes"].items():
            assert_matches(getattr(loaded, attribute), value)
        assert not getattr(loaded, "model_", loaded).biases.flags.writeable


def test_new_pickle_contains_only_file_bytes_and_class_name():
    model = fit_unscaled(*make_noisy_problem(0, 40, 3)).model
    arguments = [argument for _, argument, _ in pickletools.genops(pickle.dumps(model))]
    assert model.to_bytes() in arguments
    assert [text for text in arguments if isinstance(text, str)] == ["margrave.model.model", "Model", "file"]


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
@pytest.mark.parametrize(
    "copy_model", [lambda m: m, copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_model_arrays_are_read_only(to_matrix, copy_model):
    rows, labels = make_noisy_problem(0, 60, 3)
    model = copy_model(fit_unscaled(to_matrix(rows), labels, probability=True).model)
    arrays = [model.biases, model.platt, model.scaler.offset, model.scaler.scale]
    for matrix in model.alphas, model.support_vectors:
        arrays += [matrix.data, matrix.indices, matrix.indptr] if issparse(matrix) else [matrix]
    for array in arrays:
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0


def test_label_with_lone_surrogate_survives_pickling():
    model = replace(fit_unscaled(*make_noisy_problem(0, 40, 3)).model, classes=("a\udc80", "b"))
    assert pickle.loads(pickle.dumps(model)).classes == model.classes
