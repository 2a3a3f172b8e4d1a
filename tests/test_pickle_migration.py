"""Results that release 0.2.0 pickled, from random data. Never regenerate them."""

import json
import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from margrave.pickle_migration import MOVED_NAMES

DIRECTORY = Path(__file__).parent / "model" / "second_release_pickles"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


@pytest.fixture
def results():
    return pickle.loads((DIRECTORY / "results.pickle").read_bytes())


def test_results_keep_their_values(results):
    tuning = results["tuning"]
    assert (tuning.best, tuning.best_score) == (EXPECTED["best"], EXPECTED["best_score"])
    assert results["regression_tuning"].best == EXPECTED["regression_best"]
    assert_allclose(tuning.model.decision(EXPECTED["rows"]), EXPECTED["decision"], atol=1e-10)
    assert results["score"].arrays[0].tolist() == EXPECTED["decision"]
    assert results["evaluation"].scores["accuracy"] == EXPECTED["accuracy"]
    assert results["explanation"].values.tolist() == EXPECTED["contributions"]
    assert results["encoder"] == tuning.model.encoder
    assert [version.version for version in results["history"]] == [EXPECTED["version"]]


@pytest.mark.parametrize("name", ["tuning", "regression_tuning"])
def test_tuning_result_writes_its_report(results, name, tmp_path):
    results[name].write_report(tmp_path / "report.html")
    assert results[name].model.version in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("module", MOVED_NAMES)
def test_former_module_has_each_moved_name(module):
    assert vars(import_module(f"margrave.{module}")).keys() >= MOVED_NAMES[module].keys()


def test_former_module_loads_before_margrave_is_imported():
    script = (
        "import pickle; print(pickle.loads(b'cmargrave.model.encoding.encoder\\nEncoder\\n.').__module__)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True).strip()
        == "margrave.encoding.encoder"
    )


def test_other_missing_modules_still_raise():
    with pytest.raises(ModuleNotFoundError):
        import_module("margrave.model.encoding.missing")
