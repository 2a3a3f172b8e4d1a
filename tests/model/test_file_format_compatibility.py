"""Stored files of each format version, fitted on the Palmer penguins and random data. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import pytest

import margrave
from margrave.model import get_scorer
from numpy_reference import compute_margins

EXPECTED_OUTPUTS = {
    directory / f"{name}.margrave": expected
    for directory in sorted(Path(__file__).parent.glob("format_*"))
    for name, expected in json.loads((directory / "expected.json").read_text()).items()
}
parametrize_stored_files = pytest.mark.parametrize(
    "path", EXPECTED_OUTPUTS, ids=lambda path: f"{path.parent.name}-{path.stem}"
)


@parametrize_stored_files
def test_stored_file_reproduces_recorded_outputs(path):
    model, expected = margrave.load(path), EXPECTED_OUTPUTS[path]
    for method in expected.keys() - {"rows"}:
        actual = getattr(model, method)(expected["rows"])
        actual = actual.values[:, :8] if method == "explain" else actual
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected[method], rtol=1e-10, atol=1e-10)
        else:
            assert actual.tolist() == expected[method]


@parametrize_stored_files
def test_stored_arrays_match_reference_margins(path):
    model = margrave.load(path)
    rows = model.support_vectors * 0.9
    np.testing.assert_allclose(
        get_scorer(model).compute_margins(rows), compute_margins(model, rows), rtol=1e-10, atol=1e-10
    )


@parametrize_stored_files
def test_reserialization_is_byte_identical(path):
    assert margrave.load(path).to_bytes() == path.read_bytes()
