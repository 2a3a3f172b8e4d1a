import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_make_parametrize_id(val, argname):
    """Omit bytes from test IDs: archives contain timestamps, and all xdist workers must collect the same IDs."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def public_data():
    """The directory of public data sets described in docs/benchmarks.md."""
    if "MARGRAVE_DATA" not in os.environ:
        pytest.skip("MARGRAVE_DATA does not name the directory of public data sets")
    return Path(os.environ["MARGRAVE_DATA"]).resolve()
