"""The rendered HTML report, for every task and for edge-case data shapes."""

import base64
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import polars as pl
import pytest
from bs4 import BeautifulSoup
from scipy import sparse
from sklearn import svm
from sklearn.datasets import make_blobs

import margrave
from margrave.report.page import write_report

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

ROWS, LABELS = make_blobs(90, 4, centers=3, cluster_std=3, random_state=0)


def parse_report(report_path):
    """Parse the report into `html`, `text` and `figures` (SVG texts by title), and validate each SVG."""
    page, figures = BeautifulSoup(report_path.read_text("utf-8"), "html.parser"), {}
    for image in page.find_all("img"):
        media_type, content = image["src"].split(",")
        assert media_type == "data:image/svg+xml;base64"
        svg = ElementTree.fromstring(base64.b64decode(content))
        figures[image["alt"]] = [text.text for text in svg.findall(".//{*}text")]
    assert not page.select("script, link, iframe, a, [onerror]")
    return SimpleNamespace(html=page, text=" ".join(page.body.get_text(" ").split()), figures=figures)


@pytest.fixture
def report_path(tmp_path):
    return tmp_path / "report.html"


def test_classifier_report_has_all_sections(report_path):
    model = margrave.train(ROWS[:, :2], LABELS, probability=True, report=report_path)
    page, correct_mask = parse_report(report_path), model.predict(ROWS[:, :2]) == LABELS
    assert list(page.figures) == [
        "ROC curve",
        "Precision-recall curve",
        "Calibration",
        "Margins",
        "Importance",
        "Effect of x0",
        "Effect of x1",
        "Decision boundary",
        "Support vectors per class",
        "Kernel matrix",
    ]
    for expected_text in (
        "Training scores",
        f"Accuracy {correct_mask.mean():.1%}",
        "Exact",
        "which are training rows",
    ):
        assert expected_text in page.text
    counts = np.array([int(cell.text) for cell in page.html.select(".shaded td")]).reshape(3, 3)
    assert counts.diagonal().tolist() == np.bincount(LABELS, correct_mask).tolist()


def test_user_text_is_escaped_regardless_of_matplotlib_settings(report_path):
    names = ["<script>x</script>", r"$\frac{$", "_類\x01"]
    frame = pl.DataFrame(
        {"$x$": ROWS[:, 0], '"><img onerror=1>': ROWS[:, 1], "</title><script>": np.take(names, LABELS)}
    )
    with matplotlib.rc_context({"text.usetex": True}):
        margrave.train(frame, "</title><script>", report=report_path)
        assert matplotlib.rcParams["text.usetex"]
    page = parse_report(report_path)
    assert page.html.h1.text == "Predicting </title><script>"
    assert names[0] in page.text
    assert {*names[:2], "_類\ufffd", *frame.columns[:2]} <= set(page.figures["Decision boundary"])


def make_sparse_rows(column_count):
    return sparse.random_array(
        (60, column_count), density=8 / column_count, format="csr", random_state=column_count
    )


def make_categorical_frame():
    return pl.DataFrame({"colour": ["red", "blue", None] * 30, "big": ROWS[:, 0] > 0, "label": LABELS})


DATA_CASES = {
    "regression": (ROWS, ROWS[:, 0], {}, ROWS + 0.1, ROWS[:, 0], "Fitted surface, on a slice"),
    "regression on one feature": (ROWS[:, :1], ROWS[:, 1], {}, ROWS[:, :1], ROWS[:, 1], "Fitted curve"),
    "no support vectors": (ROWS, np.full(90, 2.5), {}, ROWS[:1], [2.5], "Fitted surface, on a slice"),
    "novelty": (ROWS[:, :1], None, {"task": "novelty"}, 2 * ROWS[:, :1], None, "Decision boundary"),
    "novelty with labels": (ROWS, None, {"task": "novelty"}, 2 * ROWS, LABELS == 1, "ROC curve"),
    "identical rows": (np.ones((9, 3)), None, {"task": "novelty"}, np.ones((2, 3)), None, "Kernel matrix"),
    "one feature": (ROWS[:, :1], LABELS, {"multiclass": "ovr"}, ROWS[:, :1], LABELS * 2, "Decision boundary"),
    "one row": (
        ROWS,
        LABELS > 0,
        {"threshold": 0.3, "positive": True},
        ROWS[:1],
        [True],
        "Decision boundary, on a slice",
    ),
    "categories": (
        make_categorical_frame(),
        None,
        {"kernel": "linear"},
        make_categorical_frame(),
        None,
        "Decision boundary",
    ),
    "new sparse columns": (
        make_sparse_rows(50_000),
        LABELS[:60],
        {},
        make_sparse_rows(60_000),
        LABELS[:60],
        "Kernel matrix",
    ),
}


@pytest.mark.parametrize("case_name", DATA_CASES)
def test_report_renders_for_every_data_case(report_path, case_name):
    rows, target, options, X_test, y_true, expected = DATA_CASES[case_name]
    margrave.evaluate(margrave.train(rows, target, **options), X_test, y_true, report=report_path)
    page = parse_report(report_path)
    assert expected in page.figures
    assert "Not plotted" not in page.text
    assert not {"nan", "nan%", "inf", "None"} & set(page.text.replace(".", " ").split())


def test_imported_model_renders_without_summary(report_path):
    source = svm.SVC().fit(ROWS[:60], LABELS[:60])
    margrave.evaluate(margrave.from_sklearn(source), ROWS[60:], LABELS[60:], report=report_path)
    page = parse_report(report_path)
    assert "Held-out scores" in page.text
    assert set(map(str, source.n_support_)) <= set(page.figures["Support vectors per class"])


def test_report_size_is_bounded_for_many_classes_and_rows(report_path):
    rows, labels = make_blobs(20_000, 2, centers=40, random_state=0)
    margrave.evaluate(
        margrave.train(rows[:200], labels[:200], task="classify"), rows, labels, report=report_path
    )
    page = parse_report(report_path)
    assert "Confusion matrix" in page.figures
    assert "of the 20,000 rows" in page.text
    assert report_path.stat().st_size < 2_500_000


def test_search_report_has_heat_map_and_out_of_fold_curves(report_path):
    result = margrave.tune(ROWS, LABELS > 0, C=[0.1, 10], gamma=[0.01, 1], folds=3, report=report_path)
    page = parse_report(report_path)
    assert "Out-of-fold scores" in page.text
    assert f"roc_auc {result.best_score:.4g}" in page.text
    assert {f"{candidate['score']:.4g}" for candidate in result.cells} <= set(
        page.figures["Scores, C by gamma"]
    )
    assert "ROC curve" in page.figures


def test_report_never_overwrites_input_and_failure_preserves_report(tmp_path, report_path):
    data_path = tmp_path / "data.csv"
    data_path.write_text(text := "x,label\n1,a\n1,b\n2,a\n2,b\n")
    model = margrave.train(data_path)
    for operation in (
        lambda: margrave.train(data_path, report=data_path),
        lambda: margrave.evaluate(model, data_path, report=data_path),
    ):
        with pytest.raises(margrave.InputError, match="also the input"):
            operation()
    with pytest.raises(margrave.InputError, match="write"):
        write_report(tmp_path / "absent" / "report.html", model, margrave.evaluate(model, data_path))
    report_path.write_text("earlier")
    with pytest.raises(margrave.InputError, match="cannot be separated"):
        margrave.train(data_path, C=np.inf, report=report_path)
    assert (data_path.read_text(), report_path.read_text()) == (text, "earlier")
    assert sorted(tmp_path.iterdir()) == [data_path, report_path]


def test_every_feature_type_is_plotted_and_explained(report_path):
    rng = np.random.default_rng(0)
    days, late_mask = rng.integers(0, 700, 150), rng.random(150) < 0.5
    frame = pl.DataFrame(
        {
            "note": [f"the parcel came {'late' if is_late else 'early'} today" for is_late in late_mask],
            "day": np.datetime64("2020-01-01") + days,
            "price": pl.Series(prices := rng.lognormal(6, 2, 150)).scatter(range(9), None),
            "embedding": rng.normal(size=(150, 4)).tolist(),
            "shop": rng.choice(["a", "b"], 150),
        }
    )
    target = days / 200 + 2 * late_mask + np.log(prices)
    margrave.train(frame, target, text="note", kernel="laplacian", skew=True, report=report_path)
    page = parse_report(report_path)
    assert any(text.startswith("2020-") for text in page.figures["Effect of day"])
    assert "late" in page.figures["Effect of note"]
    assert (
        max(float(text.replace(",", "")) for text in page.figures["Effect of price"] if text[0].isdigit())
        > 1000
    )
    assert "Worst errors" in page.text and "Not plotted" not in page.text
    assert page.html.select("source[media]")


def test_baseline_warning_appears_first(report_path):
    margrave.train(ROWS, np.arange(90) % 9 == 0, class_weight="none", C=0.01, report=report_path)
    (warning,) = parse_report(report_path).html.select(".warning")
    assert "no better than the baseline" in warning.text and warning.find_previous_sibling() is None


def test_reduced_set_report_plots_score_by_vector_count(report_path):
    margrave.train(ROWS, LABELS > 0, vectors=2, report=report_path)
    page = parse_report(report_path)
    assert "Score by vector count" in page.figures
    assert "KKT" not in page.text and "which are training rows" not in page.text
