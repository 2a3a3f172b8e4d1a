import numpy as np
import pytest

import margrave
from fit_helpers import make_column
from margrave.training.fit_options import FitOptions


@pytest.mark.parametrize(
    "options",
    [
        {"C": 0},
        {"C": float("nan")},
        {"C": "1"},
        {"gamma": -1},
        {"gamma": "wide"},
        {"nu": 1.5},
        {"degree": 2.5},
        {"kernel": "cubic"},
        {"tol": 0},
        {"memory": "lots"},
        {"threads": 0},
        {"threshold": 1},
        {"colour": "red"},
    ],
    ids=str,
)
def test_invalid_option_error_names_option(options):
    with pytest.raises(margrave.InputError, match=next(iter(options))):
        margrave.train(make_column(0, 1), [0, 1], **options)


@pytest.mark.parametrize(
    ("text", "expected_bytes"), [("1GB", 10**9), ("1.5 MiB", 1_572_864), ("200m", 2 * 10**8), (4096, 4096)]
)
def test_memory_size_parsing(text, expected_bytes):
    assert FitOptions(memory=text).memory_bytes == expected_bytes


@pytest.mark.parametrize(("multiclass", "class_count"), [("ovo", 2001), ("ovr", 30_000)])
def test_too_many_classes_error_reports_limit(multiclass, class_count):
    with pytest.raises(margrave.InputError, match=f"{class_count:,} classes, and the limit is 2,000"):
        margrave.train(
            make_column(*range(class_count)), np.arange(class_count), task="classify", multiclass=multiclass
        )


@pytest.mark.parametrize("options", [{"positive": 1}, {"threshold": "auto"}, {"class_weight": "balanced"}])
def test_classifier_option_is_rejected_for_regression(options):
    with pytest.raises(margrave.InputError, match=f"{next(iter(options))} applies only to classification"):
        margrave.train(make_column(0, 1, 2), [0.5, 1, 2], **options)
