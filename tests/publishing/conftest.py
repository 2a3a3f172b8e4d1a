import dataclasses
import secrets
from itertools import count

import numpy as np
import pytest

import margrave
from deploy.s3 import BUCKET, configure_s3_clients, start_s3_server
from margrave.model.parts import Score, Summary


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with start_s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3, monkeypatch):
    """A unique empty prefix on the local S3 test server."""
    configure_s3_clients(s3, monkeypatch)
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture(params=["directory", "bucket"])
def location(request, tmp_path):
    return str(tmp_path / "store") if request.param == "directory" else request.getfixturevalue("bucket")


@pytest.fixture(scope="session")
def model_factory():
    """A function that creates distinct models whose summaries record the given row count and scores."""
    x = np.random.default_rng(0).normal(size=(40, 2))
    base_model = margrave.train(x, x[:, 0] > 0)
    counter = count()

    def make_model(row_count=1000, split="out-of-fold", **scores):
        recorded_scores = {name: Score(value, 0.5) for name, value in (scores or {"accuracy": 0.9}).items()}
        summary = Summary(
            rows=row_count,
            scores=recorded_scores if split else {},
            scored_on=split,
            notes=(str(next(counter)),),
        )
        return dataclasses.replace(base_model, summary=summary)

    return make_model
