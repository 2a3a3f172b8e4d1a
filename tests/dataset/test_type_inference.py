"""Column type inference, column exclusion, and task inference from the target."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import issparse

from margrave.dataset.loading import load_dataset
from margrave.errors import InputError

ROW_COUNT = 40
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT)
PERMUTATION = np.random.default_rng(0).permutation(ROW_COUNT)


def load_with_noise_column(name, values, **options):
    return load_dataset(pd.DataFrame({name: values, "noise": NOISE}), NOISE > 0, **options)


def load_csv_with_targets(write_data_file, targets, **options):
    return load_dataset(
        write_data_file("x,target\n" + "".join(f"{index}.5,{y}\n" for index, y in enumerate(targets))),
        **options,
    )


@pytest.mark.parametrize(
    ("name", "values", "expected_reason"),
    [
        ("c", [3] * ROW_COUNT, "constant"),
        ("c", ["a", " A"] * 20, "constant"),
        ("c", [None] * ROW_COUNT, "empty"),
        ("c", ["?", "NA"] * 20, "empty"),
        ("n", range(1, ROW_COUNT + 1), "row number"),
        ("Unnamed: 0", PERMUTATION * 3, "row number"),
        ("", PERMUTATION * 3, "row number"),
        ("", [*range(20), *range(20)], "row number"),
        *[(name, PERMUTATION * 3, "row number") for name in ("rownames", "index", "Row No.", "row_number")],
        ("customer_id", PERMUTATION // 2, "identifier"),
        ("CUSTOMERID", PERMUTATION, "identifier"),
        ("who", [f"person {number}" for number in PERMUTATION], "free text or identifier"),
        ("ticket", [f"A/{n}" if n % 4 == 0 else str(n) for n in PERMUTATION], "free text or identifier"),
    ],
)
def test_column_is_excluded_with_reason(name, values, expected_reason):
    dataset = load_with_noise_column(name, values)
    assert (list(dataset.left_out.values()), dataset.matrix.shape[1]) == ([expected_reason], 1)


@pytest.mark.parametrize(
    ("name", "values", "expected_type"),
    [
        ("income", PERMUTATION * 1013, "number"),
        ("salary_at_start", PERMUTATION * 9 + 45000, "number"),
        ("rank", PERMUTATION, "number"),
        ("price_index", PERMUTATION + 90, "number"),
        ("row", PERMUTATION // 4, "number"),
        ("year", range(1980, 1980 + ROW_COUNT), "number"),
        ("paid", PERMUTATION * 7, "number"),
        ("offset", NOISE + 1.7e9, "number"),
        ("c", ["TRUE", "false", "NA", "True"] * 10, "boolean"),
        ("c", ["x", None] * 20, "category"),
        ("month", ["mar", "may"] * 20, "category"),
        ("code", pd.Categorical([1, 2] * 20), "category"),
        ("age", ["10-19", "20-29"] * 20, "category"),
        ("children", ["0", "1", "2", "3+"] * 10, "category"),
    ],
)
def test_column_type_is_inferred(name, values, expected_type):
    assert load_with_noise_column(name, values).encoder.features[0].type == expected_type


@pytest.mark.parametrize(
    "values",
    [[*"0101" * 9, "0", "1", "1", "x"], [*NOISE[:25], *["unknown"] * 15], [f"{n} kg" for n in PERMUTATION]],
)
def test_invalid_cells_in_numeric_column_raise_instead_of_changing_type(values):
    with pytest.raises(InputError, match=r"column 'c'.* is not a finite number"):
        load_with_noise_column("c", values)


def test_explicit_categorical_distinguishes_na_category_from_missing(write_data_file):
    path = write_data_file("region,x,target\nEU,1,a\nNA,?,b\nAS,3,a\n,NA,b\nN/A,5,a\n")
    dataset = load_dataset(path, categorical="region")
    assert dataset.encoder.features[0].categories == ("AS", "EU", "NA")
    expected = [[0, 1, 0, 1], [0, 0, 1, np.nan], [1, 0, 0, 3], [0, 0, 0, np.nan], [0, 0, 0, 5]]
    np.testing.assert_array_equal(dataset.matrix, expected)


def test_excel_na_error_is_missing_in_string_columns(write_data_file):
    dataset = load_dataset(write_data_file("region,target\nEU,a\n#N/A,b\nAS,#N/A\nNA,b\n"))
    assert (dataset.encoder.features[0].categories, dataset.classes) == (("EU", "NA"), ("a", "b"))


def test_ambiguous_labels_and_ids_are_kept_with_note(write_data_file):
    assert "'NA' is treated as a class" in load_csv_with_targets(write_data_file, ["EU", "NA", "EU"]).notes[0]
    path = write_data_file("".join(f"{100_000 + 37 * n},{n % 3},{n % 2}\n" for n in PERMUTATION))
    dataset = load_dataset(path, "last")
    assert (dataset.matrix.shape[1], "--drop 1" in dataset.notes[0]) == (2, True)
    assert not load_dataset(path, "last", numeric="1").notes


def test_column_options_override_inference():
    assert (
        load_with_noise_column("id", PERMUTATION, numeric="ID").matrix[:, 0].tolist() == PERMUTATION.tolist()
    )
    assert load_with_noise_column("code", PERMUTATION % 3, categorical=["code"]).encoder.features[
        0
    ].categories == tuple("012")
    assert (
        load_with_noise_column("when", ["2021-03-01", "2021-03-09"] * 20, categorical=[1]).matrix.shape[1]
        == 3
    )
    assert load_with_noise_column("x", NOISE, drop=["x"]).left_out == {"x": "dropped on request"}
    with pytest.raises(InputError, match=r"no column 'z' for --drop.*'x', 'noise'"):
        load_with_noise_column("x", NOISE, drop=["z"])


def test_row_number_column_is_kept_if_it_is_the_only_feature():
    assert load_dataset(pd.DataFrame({"x": range(20)}), task="novelty").matrix[:, 0].tolist() == [*range(20)]


def test_target_column_is_excluded_from_features():
    frame = pd.DataFrame({"x": NOISE, "y": NOISE > 0})
    assert load_dataset(frame, frame["y"]).encoder.column_names == ["x"]
    assert load_dataset(frame.rename(columns={"y": "Label"}), task="novelty").encoder.column_names == ["x"]


def test_high_cardinality_one_hot_matrix_is_sparse():
    dataset = load_dataset({"zip": [f"z{n % 500:03}" for n in range(2000)]}, np.arange(2000) % 2)
    assert issparse(dataset.matrix)
    np.testing.assert_array_equal(dataset.matrix.toarray(), np.tile(np.eye(500), (4, 1)))


def test_weights_and_groups_stay_aligned_after_dropping_unlabeled_rows(write_data_file):
    path = write_data_file("c,w,g,target\na,1,p,0\nb,9,q,\nb,2,P,1\nz,0,q,1\na,3,r,0\nb,4,r,1\n")
    dataset = load_dataset(path, weight="w", group="g")
    assert dataset.weights.tolist() == [1, 2, 0, 3, 4]
    assert dataset.split.groups[0] == dataset.split.groups[1] != dataset.split.groups[2]
    assert dataset.encoder.column_names == ["c=a", "c=b"]
    assert dataset.notes == ("Skipped 1 row with no target.",)
    with pytest.raises(InputError, match=r"line 3, column 'w'.*weight of 0 or more"):
        load_dataset(write_data_file("x,w,target\n1,1,0\n2,-1,1\n"), weight="w")


@pytest.mark.parametrize(
    ("targets", "expected_classes"),
    [
        (["yes", "no", "Yes ", "yes"], ("no", "yes")),
        (["True", "FALSE", "NA"], (False, True)),
        (["007", "12", "7"], ("007", "12", "7")),
        (["-1.0", "-1", "+1", "?"], (-1, 1)),
        (["10", "9"], (9, 10)),
        (["NA", "EU"], ("EU", "NA")),
        ([*"aAbBcC"], tuple("ABCabc")),
        (range(20), tuple(range(20))),
    ],
)
def test_class_label_type_is_inferred(write_data_file, targets, expected_classes):
    assert repr(load_csv_with_targets(write_data_file, targets).classes) == repr(expected_classes)


def test_task_is_inferred_from_target(write_data_file):
    assert load_csv_with_targets(write_data_file, [1, 2.5]).task == "regress"
    assert load_csv_with_targets(write_data_file, [1, 2.5], task="classify").classes == (1.0, 2.5)
    assert load_csv_with_targets(write_data_file, range(21), task="regress").targets.tolist() == [*range(21)]
    for targets, options, message in [
        (range(21), {}, "--task"),
        (["a", "b"], {"task": "regress"}, "line 2, column 'target'"),
        ([0, 1, 0, 1, "l"], {}, "line 6, column 'target'"),
        (["", "?"], {}, "no row with a target"),
    ]:
        with pytest.raises(InputError, match=message):
            load_csv_with_targets(write_data_file, targets, **options)


def test_python_labels_are_not_coerced():
    assert load_dataset([[1], [2], [3]], ["1", np.nan, "a"]).classes == ("1", "a")
    assert repr(load_dataset([[1], [2], [3]], [True, None, False]).classes) == "(False, True)"
    assert load_dataset(pd.DataFrame({"x": [5, 2], "target": ["1", "2"]})).classes == ("1", "2")


def test_label_spellings_are_merged_with_note_unless_categorical(write_data_file):
    assert "'Yes' is 'yes'" in load_csv_with_targets(write_data_file, ["yes", "no", "Yes", "yes"]).notes[0]
    assert load_csv_with_targets(write_data_file, ["AA", "Aa", "B"], categorical="target").classes == (
        "AA",
        "Aa",
        "B",
    )


@pytest.mark.parametrize("name", ["*", "^a.*$", "<script>", "[red]", "column_2"])
def test_column_name_with_special_characters_is_literal(write_data_file, small_blocks, name):
    path = write_data_file(f"{name},ab,target\n" + "1,u,0\n2,v,1\n" * 200 + "?,u,0\n")
    dataset = load_dataset(path)
    assert dataset.encoder.column_names == [name, "ab=u", "ab=v"]
    assert dataset.encoder.fit(dataset.matrix).encode(path).matrix[-1].tolist() == [1.5, 1, 0]
