import pytest

from margrave.reduced_set import compression, direct_fit, distillation, fitting


@pytest.fixture(autouse=True)
def reduced_limits(monkeypatch):
    """Lower the step counts and the large-data row thresholds, which suffices for these easy problems."""
    for name in "_GROWTH_STEPS", "_FINAL_SIZE_STEPS", "_FINE_TUNING_STEPS":
        monkeypatch.setattr(compression, name, 120)
    monkeypatch.setattr(distillation, "_TARGET_ROW_COUNT", 4000)
    monkeypatch.setattr(fitting, "MAX_EXACT_ROWS", 3000)
    monkeypatch.setattr(fitting, "_REFERENCE_ROWS", 1000)
    monkeypatch.setattr(direct_fit, "_PASS_STEPS", 40)
    monkeypatch.setattr(direct_fit, "_MAX_PASSES", 2)
