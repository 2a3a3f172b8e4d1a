"""The public functions' signatures, and the package's lazily imported names."""

import inspect
import re
import subprocess
import sys
from dataclasses import fields
from pkgutil import resolve_name
from typing import get_args

import numpy as np
import pytest
from cyclopts import App

import margrave
import margrave_service
from margrave.choices import KernelChoice
from margrave.cli import main
from margrave.kernels.registry import KERNELS
from margrave_service.server_options import ServerOptions

FUNCTION_NAMES = ["train", "tune", "compress", "evaluate", "publish"]


def get_command_defaults(name):
    """Return each long option of `margrave NAME` as a Python keyword, with its default."""
    app = App()
    app.default(resolve_name(f"margrave.cli.{name}:{name}"))
    return {
        flag[2:].replace("-", "_"): argument.field_info.default
        for argument in app.assemble_argument_collection()
        if argument.parse
        for flag in argument.parameter.name
        if flag.startswith("--") and flag not in ("--json", "--output")
    }


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_signature_has_the_options_and_defaults_of_the_command(name):
    defaults = {
        parameter.name: parameter.default
        for parameter in inspect.signature(getattr(margrave, name)).parameters.values()
        if parameter.name not in ("model", "data", "store", "progress")
    }
    assert defaults == get_command_defaults(name)


def test_create_app_has_the_options_and_defaults_of_serve():
    parameters = inspect.signature(margrave_service.create_app).parameters
    defaults = {
        name: parameters[name].default for name in parameters.keys() - {"path", "middleware", "plugins"}
    }
    assert defaults == {option.name: option.default for option in fields(ServerOptions)}


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_docstring_documents_every_parameter(name):
    function = getattr(margrave, name)
    arguments_section = inspect.getdoc(function).partition("Args:")[2].partition("Raises:")[0]
    documented_names = ", ".join(re.findall(r"^    (\w[\w, ]*):", arguments_section, re.MULTILINE)).split(
        ", "
    )
    assert sorted(documented_names) == sorted(inspect.signature(function).parameters)


def test_kernel_choice_lists_every_kernel():
    assert get_args(KernelChoice) == tuple(KERNELS)


def test_train_accepts_none_values_and_the_best_options_of_tune():
    X = np.random.default_rng(0).normal(size=(40, 2))
    y = X[:, 0] * X[:, 1] > 0
    unset_options = dict.fromkeys(
        ["kernel", "nu", "task", "drop", "text", "threshold", "max_time", "separator"]
    )
    result = margrave.tune(X, y, C=[1, 10], gamma=np.array([0.1, 1]), degree=None, folds=2, **unset_options)
    model = margrave.train(X, y, **unset_options, **result.best)
    np.testing.assert_allclose(model.decision(X), result.model.decision(X), atol=0.02)


@pytest.mark.parametrize(
    ("name", "option", "suggestion"),
    [
        ("tune", "cv", "Use 'folds' instead."),
        ("tune", "scoring", "Use 'metric' instead."),
        ("train", "random_state", "Use 'seed' instead."),
        ("train", "sample_weight", "Use 'weight' instead."),
        ("compress", "n_jobs", "Use 'threads' instead."),
        ("train", "cv", "Its equivalent, 'folds', is an option of tune."),
        ("train", "gama", "Did you mean 'gamma'?"),
        ("tune", "c", "Did you mean 'C'?"),
        ("publish", "seperator", "Did you mean 'separator'?"),
        ("evaluate", "colour", "The options are model, data, target, positive, "),
    ],
)
def test_unknown_keyword_error_suggests_an_option(name, option, suggestion):
    with pytest.raises(
        margrave.InputError, match=re.escape(f"{name} has no option '{option}'. {suggestion}")
    ):
        getattr(margrave, name)("missing", "missing", **{option: 1})


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("tune --cv 3", "--cv. Use --folds instead."),
        ("tune --scoring=f1", "--scoring. Use --metric instead."),
        ("train --random-state 1", "--random-state. Use --seed instead."),
        ("train --n_jobs 2", "--n_jobs. Use --threads instead."),
        ("train --timeout 2", "--timeout. Use --max-time instead."),
        ("train --cv 3", "Its equivalent, --folds, is an option of tune."),
        ("train --gama 3", "Did you mean --gamma?"),
        ("tune --metric rmse", "Use neg_root_mean_squared_error instead."),
        ("tune --metric AUC", "Use roc_auc instead."),
    ],
)
def test_command_error_suggests_an_option(command_line, expected_message, tmp_path, capfd):
    assert main([*command_line.split(), "missing.csv", "-o", str(tmp_path / "model")]) == 2
    assert expected_message in " ".join(capfd.readouterr().err.split())


@pytest.mark.parametrize(
    "abbreviation", ["rmse", "mse", "mae", "mape", "rmsle", "auc", "logloss", "brier", "mcc"]
)
def test_metric_abbreviation_error_names_a_scikit_learn_scorer(abbreviation):
    from sklearn.metrics import get_scorer_names

    with pytest.raises(margrave.InputError) as error:
        margrave.tune("missing.csv", metric=abbreviation)
    assert re.search(r"Use (\w+) instead", str(error.value))[1] in get_scorer_names()


def test_import_loads_no_numerical_library_and_exposes_errors():
    script = """
import sys
import margrave, margrave_service
assert issubclass(margrave.errors.RowError, margrave.InputError)
assert "train" in dir(margrave) and "create_app" in dir(margrave_service)
assert not {"numpy", "numba", "polars", "litestar"} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_every_public_name_resolves():
    for name in margrave.__all__:
        assert getattr(margrave, name).__name__.removeprefix("margrave.") == name
