"""Pytest plugin that runs scikit-learn's SVM tests against Margrave's estimators.

`EXPECTED_FAILURES` lists every test that then fails, keyed by its row in docs/scikit-learn.md.
"""

from collections import Counter
from fnmatch import fnmatchcase

import pytest
import sklearn.svm

import margrave

PRIVATE_API_REASON = "a private name of scikit-learn's"
TOLERANCE_REASON = "Solutions"
EXPECTED_FAILURES = {
    PRIVATE_API_REASON: ["test_tweak_params", "test_svc_raises_error_internal_representation"],
    TOLERANCE_REASON: [
        "test_precomputed",
        "test_svc_clone_with_callable_kernel",
        "test_negative_weight_equal_coeffs?partial-mask-label-2-*",
    ],
    "Negative weights": [
        "test_negative_weights_svc_leave_just_one_label*",
        "test_negative_weights_svc_leave_two_labels?partial-mask-label-1-*",
        "test_negative_weight_equal_coeffs?partial-mask-label-1-*",
    ],
    "Vote ties": ["test_svc_ovr_tie_breaking*"],
    "No margin": ["test_n_iter_libsvm*-4-NuSVC-*"],
    "Sparse rows": ["test_bad_input*"],
    "Overflow": ["test_svc_nonfinite_params*"],
    "Kernel functions": ["test_svr_errors"],
    "`probability`": ["test_probability_raises_futurewarning*", "test_svc_nusvc_probA_probB_deprecated*"],
}


def pytest_configure():
    for name in "SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM":
        setattr(sklearn.svm, name, getattr(margrave, name))


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, patterns in EXPECTED_FAILURES.items():
            if any(fnmatchcase(item.name, pattern) for pattern in patterns):
                # Not strict: two solutions within `tol` may agree to the precision that a test checks.
                item.add_marker(pytest.mark.xfail(reason=reason, strict=reason != TOLERANCE_REASON))


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.wasxfail for report in terminalreporter.stats.get("xfailed", []))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:4} differ by {reason}")
