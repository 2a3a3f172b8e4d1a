import gzip
import json
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.datasets import load_svmlight_file

import margrave
from importing import libsvm_reference as libsvm
from margrave import InputError, from_libsvm

requires_libsvm = pytest.mark.skipif(not libsvm.IS_INSTALLED, reason="LIBSVM's tools are not installed")
CLASSIFIER_MODEL_TEXT = (libsvm.FIXTURE_DIRECTORY / "c_svc.model").read_text()
# f(x) = 2 x1 - x3 + 0.5
LINEAR_MODEL_TEXT = (
    "svm_type epsilon_svr\nkernel_type linear\nnr_class 2\ntotal_sv 2\nrho -0.5\nSV\n2 1:1 \n-1 3:1 \n"
)


def reorder_decisions(reference):
    """Convert LIBSVM's decision values to Margrave's sorted label order and sign convention."""
    decisions, labels = np.array(reference["decisions"]), reference["labels"]
    if labels is None:
        return decisions[:, 0]
    by_pair = dict(zip(combinations(labels, 2), decisions.T, strict=True))
    by_pair |= {(second, first): -values for (first, second), values in by_pair.items()}
    if len(labels) == 2:
        return by_pair[max(labels), min(labels)]
    return np.column_stack([by_pair[pair] for pair in combinations(sorted(labels), 2)])


def assert_matches_libsvm(model, rows, reference):
    np.testing.assert_allclose(
        model.decision(rows, pairwise=True), reorder_decisions(reference), rtol=0, atol=1e-9
    )
    untied_mask = slice(None)
    if reference["labels"]:
        assert model.classes == tuple(sorted(reference["labels"]))
        if len(model.classes) > 2:
            votes = np.sort(model.decision(rows).round())
            untied_mask = votes[:, -1] > votes[:, -2]
    np.testing.assert_allclose(
        model.predict(rows)[untied_mask], np.array(reference["predictions"])[untied_mask], atol=1e-9
    )
    if "probabilities" in reference:
        # LIBSVM stops pairwise coupling early when there are more than two classes.
        expected = np.array(reference["probabilities"])[:, np.argsort(reference["labels"])]
        np.testing.assert_allclose(
            model.probabilities(rows), expected, atol=5e-3 if expected.shape[1] > 2 else 1e-6
        )


@pytest.fixture
def write_file(tmp_path):
    def write_content(text, name="model"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_content


@pytest.mark.parametrize("name", libsvm.FIXTURE_OPTIONS)
def test_each_formulation_reproduces_recorded_outputs_after_saving(name, tmp_path):
    reference = json.loads((libsvm.FIXTURE_DIRECTORY / f"{name}.json").read_text())
    from_libsvm(libsvm.FIXTURE_DIRECTORY / f"{name}.model").save(tmp_path / "saved")
    model = margrave.load(tmp_path / "saved")
    assert_matches_libsvm(model, reference["rows"], reference)
    assert len(model.predict([model.encoder.get_example()])) == 1


@requires_libsvm
@pytest.mark.parametrize("kernel", ["-t 0", "-t 1 -d 3 -r 0.5", "-t 2 -g 0.3", "-t 3 -g 0.05 -r -0.2"])
@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ("-s 0 -b 1", [1, -1]),
        ("-s 0 -b 1", [0, 1]),
        ("-s 0 -b 1 -w9 3", [4, 9, -1, 2]),
        ("-s 1 -b 1", [2, 1]),
        ("-s 1", [3, 1, 2]),
        ("-s 2", None),
        ("-s 3 -b 1", None),
        ("-s 4", None),
    ],
)
def test_outputs_match_libsvm(options, labels, kernel, tmp_path):
    data_path = libsvm.write_data_file(tmp_path / "data", *libsvm.make_dataset(labels))
    model_path = libsvm.train_model(data_path, f"{options} {kernel}", tmp_path / "model")
    # The last column is absent from the training data.
    rows = np.c_[libsvm.make_dataset(labels, seed=1)[0], np.arange(60) % 2]
    assert_matches_libsvm(from_libsvm(model_path), csr_array(rows), libsvm.compute_outputs(model_path, rows))


@requires_libsvm
def test_zero_index_implies_zero_index_base(tmp_path):
    x, y = libsvm.make_dataset([0, 1])
    data_path = libsvm.write_data_file(tmp_path / "data.svm", x, y, zero_based=True)
    model_path = libsvm.train_model(data_path, "", tmp_path / "model")
    assert_matches_libsvm(
        from_libsvm(model_path), data_path, libsvm.compute_outputs(model_path, x, index_base=0)
    )
    with pytest.raises(InputError, match="uses the index 0"):
        from_libsvm(model_path, index_base=1)


@requires_libsvm
@pytest.mark.parametrize("kernel", range(4))
@pytest.mark.parametrize("lower", [-1, 0])
def test_range_file_scaling_matches_svm_scale(kernel, lower, tmp_path):
    x, y = libsvm.make_dataset(None)
    x = np.c_[x[:, :2] * 100, np.full(60, 3), abs(x[:, 2:]) + 1000 * (lower < 0), np.ones(60)]
    y = 50 * y + 900
    range_path, scaled_path = tmp_path / "range", tmp_path / "scaled"
    data_path = libsvm.write_data_file(tmp_path / "data", x, y)
    scaled_path.write_text(libsvm.run_tool("svm-scale", "-l", lower, "-y", 0, 2, "-s", range_path, data_path))
    model_path = libsvm.train_model(scaled_path, f"-s 3 -t {kernel}", tmp_path / "model")
    rows = x[:20] + np.random.default_rng(0).normal(size=(20, 7)).round(2)
    new_data_path = libsvm.write_data_file(tmp_path / "new.svm", rows, y[:20])
    column_ranges = np.ptp(x, axis=0)
    exact_scaled_rows = np.where(
        column_ranges > 0,
        lower + (1 - lower) * (rows - x.min(axis=0)) / np.where(column_ranges, column_ranges, 1),
        0,
    )
    # svm-scale prints only six digits, so use it to verify `exact_scaled_rows` and pass those to LIBSVM.
    scaled_path.write_text(libsvm.run_tool("svm-scale", "-r", range_path, new_data_path))
    np.testing.assert_allclose(
        load_svmlight_file(scaled_path, n_features=7)[0].toarray(), exact_scaled_rows, atol=1e-5
    )
    expected = (
        y.min()
        + np.array(libsvm.compute_outputs(model_path, exact_scaled_rows)["predictions"]) * np.ptp(y) / 2
    )
    np.testing.assert_allclose(
        from_libsvm(model_path, range_path).predict(new_data_path), expected, rtol=0, atol=1e-9
    )


def test_range_file_worked_example(write_file):
    model = from_libsvm(
        write_file(LINEAR_MODEL_TEXT), write_file("y\n0 1\n100 110\nx\n-1 1\n1 0 4\n3 10 20\n", "range")
    )
    # Scaled, the row is (0.5, 0, -1); f is 2.5, which is 125 in the target's units.
    assert model.predict([[3, 99, 10]]) == pytest.approx([125], abs=1e-12)


def test_columns_without_range_are_excluded_from_distance(write_file):
    rbf_model_text = LINEAR_MODEL_TEXT.replace("linear", "rbf\ngamma 1")
    row = [{"indices": [1, 2, 9], "values": [1, 1, 1]}]
    range_path = write_file("x\n0 1\n1 0 1\n3 0 1\n", "range")
    assert from_libsvm(write_file(rbf_model_text), range_path).predict(row) == pytest.approx(2.5 - np.exp(-2))
    assert from_libsvm(write_file(rbf_model_text)).predict(row) == pytest.approx(
        0.5 + 2 * np.exp(-2) - np.exp(-4)
    )


def test_scaled_labels_are_restored_or_rejected(write_file):
    model_path = write_file(CLASSIFIER_MODEL_TEXT.replace("label 7 -2 3", "label 1 -1 0"))
    x_section = "x\n-1 1\n" + "".join(f"{index} -1 1\n" for index in range(1, 6))
    assert from_libsvm(model_path, write_file(f"y\n-1 1\n10 30\n{x_section}", "range")).classes == (
        10,
        20,
        30,
    )
    with pytest.raises(InputError, match="scaled with -y"):
        from_libsvm(model_path, write_file(f"y\n-1 1\n1 4\n{x_section}", "range"))


def test_margin_and_column_count(write_file):
    model = from_libsvm(write_file(LINEAR_MODEL_TEXT), columns=4)
    assert model.summary.margin == pytest.approx(5**-0.5)
    assert model.predict([[1, 0, 1, 7]]) == pytest.approx([1.5])
    assert from_libsvm(write_file(LINEAR_MODEL_TEXT), index_base=0).predict([[9, 1, 0, 1]]) == pytest.approx(
        [1.5]
    )
    with pytest.raises(InputError, match="uses 3 columns"):
        from_libsvm(write_file(LINEAR_MODEL_TEXT), columns=2)


@pytest.mark.parametrize(("vector_count", "vectors"), [(0, ""), (1, "3 \n")])
def test_constant_model(write_file, vector_count, vectors):
    text = (
        LINEAR_MODEL_TEXT.partition("SV\n")[0].replace("total_sv 2", f"total_sv {vector_count}")
        + f"SV\n{vectors}"
    )
    assert from_libsvm(write_file(text)).predict([{"indices": [4], "values": [2]}]).tolist() == [0.5]


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\n\n").replace(" ", "\t"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_bom_whitespace_and_gzip_do_not_change_model(write_file, reformat):
    assert (
        from_libsvm(write_file(reformat(CLASSIFIER_MODEL_TEXT))).version
        == from_libsvm(write_file(CLASSIFIER_MODEL_TEXT)).version
    )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "not a LIBSVM model"),
        ("1 1:0.5\n", "not a LIBSVM model"),
        (gzip.compress(CLASSIFIER_MODEL_TEXT.encode())[:200], "Cannot read"),
        (LINEAR_MODEL_TEXT.replace("linear", "precomputed"), "'precomputed' cannot be imported"),
        (LINEAR_MODEL_TEXT.replace("linear", "rbf"), "no line gamma"),
        (LINEAR_MODEL_TEXT.replace("linear", "rbf\ngamma -1"), "gamma must be"),
        (LINEAR_MODEL_TEXT.replace("-0.5", "nan"), "line 5: expected one finite number"),
        (LINEAR_MODEL_TEXT.replace("\n-1 3:1", "\n\n-1 3:x"), "line 9"),
        (LINEAR_MODEL_TEXT.replace("3:1", "3:nan"), "NaN"),
        (LINEAR_MODEL_TEXT.replace("3:1", "3:1e200"), "overflows"),
        (LINEAR_MODEL_TEXT.replace("3:1", "99999999999:1"), "above the limit"),
        (LINEAR_MODEL_TEXT + "1 1:1\n", "corrupt"),
        (CLASSIFIER_MODEL_TEXT.replace("nr_class 3", "nr_class 1"), "one class"),
        (CLASSIFIER_MODEL_TEXT.replace("nr_class 3", "nr_class 2000000000"), "2,000,000,000 finite numbers"),
        (CLASSIFIER_MODEL_TEXT.replace("label 7 -2 3", "label 7 7 3"), "duplicated"),
        (CLASSIFIER_MODEL_TEXT.replace("nr_sv ", "nr_sv 1"), "do not add up"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "gzip",
)
def test_invalid_model_file_error_states_cause(write_file, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        from_libsvm(write_file(text))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (LINEAR_MODEL_TEXT, "not a range file"),
        ("y\n0 1\n0 1\n", "no section x"),
        ("x\n-1 1\n1 0 4\n", "index 3, for which"),
        ("x\n-1 1\n", "index 1, for which"),
        ("x\n1 1\n1 0 4\n3 0 1\n", "line 2: the lower limit"),
        ("x\n-1 1\n1 4 0\n3 0 1\n", "line 3: the minimum"),
        ("x\n-1 1\n3 0 4\n1 0 1\n", "line 4: indices"),
    ],
)
def test_invalid_range_file_error_states_cause(write_file, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        from_libsvm(write_file(LINEAR_MODEL_TEXT), write_file(text, "range"))


@given(length=st.integers(0, len(CLASSIFIER_MODEL_TEXT) - 1))
def test_truncated_model_file_is_rejected(tmp_path_factory, length):
    model_path = tmp_path_factory.getbasetemp() / "cut.model"
    model_path.write_text(CLASSIFIER_MODEL_TEXT[:length])
    with pytest.raises(InputError, match=r"truncated|not a LIBSVM model"):
        from_libsvm(model_path)
