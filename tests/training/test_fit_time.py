"""The warning before a long fit."""

import pytest

import margrave
from fit_helpers import make_noisy_problem
from margrave.training import fit_time


@pytest.mark.parametrize(
    ("trial_seconds", "expected_text"), [(0.1, None), (3, "about 13 minutes"), (45, "about 3 hours")]
)
def test_long_fit_warning_extrapolates_subsample_time(monkeypatch, caplog, trial_seconds, expected_text):
    now = fit_time.read_clock()
    monkeypatch.setattr(fit_time, "read_clock", iter([now + 100, now + 100 + trial_seconds] * 2).__next__)
    monkeypatch.setattr(fit_time, "_MAX_TRIAL_ROWS", 100)
    monkeypatch.setattr(fit_time, "_MAX_KERNEL_PASSES", 1e15)
    margrave.train(*make_noisy_problem(0, 800, 3))
    assert expected_text in caplog.text and "--vectors" in caplog.text if expected_text else not caplog.text
