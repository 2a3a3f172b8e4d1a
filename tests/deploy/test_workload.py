"""The load test's row generation, load shapes and response validation, without a server."""

import json
from random import Random

import numpy as np
import pytest
from scipy.sparse import random_array

from loadtests.shapes import SHAPES
from loadtests.workload import Workload, generate_row
from margrave.dataset.loading import load_dataset
from margrave.model import Encoder

MODEL_METADATA = {
    "name": "m",
    "task": "classify",
    "classes": ["no", "yes"],
    "probabilities": False,
    "example": [1.0],
    "features": [{"name": "x0", "type": "number"}],
}


def fit_encoder(data, target):
    dataset = load_dataset(data, target)
    return dataset.encoder.fit(dataset.matrix, None)


@pytest.mark.parametrize("kind", ["table", "array", "sparse", "zeros"])
def test_generated_rows_are_valid_and_distinct(kind, penguins_csv):
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    encoder = {
        "table": lambda: fit_encoder(penguins_csv, "species"),
        "array": lambda: fit_encoder(rng.normal(size=(40, 3)), labels),
        "sparse": lambda: fit_encoder(random_array((40, 5000), density=0.01, random_state=rng), labels),
        "zeros": lambda: Encoder.create_numeric(9, sparse=True, index_base=1),
    }[kind]()
    features = [
        {"name": feature.name, "type": feature.type, "categories": feature.categories}
        for feature in encoder.features
    ]
    model = {"example": encoder.get_example(), "features": features, "index_base": encoder.index_base}
    random = Random(0)
    rows = [json.dumps(generate_row(model, random)) for _ in range(50)]
    encoded = encoder.encode([*map(json.loads, rows)])
    assert encoded.matrix.shape == (50, encoder.width)
    assert not encoded.filled
    assert not encoded.unseen
    assert len(set(rows)) == 50


@pytest.mark.parametrize(
    ("action", "content", "expected_error"),
    [
        ("predict", {"predictions": ["maybe"]}, "invalid"),
        ("predict", {"predictions": []}, "row count"),
        ("predict", {"predictions": ["no"], "model": "other"}, "model name"),
        ("predict", {"predictions": ["no"], "warnings": ["unseen"]}, "warning"),
        ("decision", {"decisions": [None]}, "invalid"),
        ("decision", {"decisions": [[0.1, 0.2]]}, "invalid"),
    ],
)
def test_invalid_response_is_reported(action, content, expected_error):
    workload = Workload(MODEL_METADATA, batch_rows=4)
    assert expected_error in workload.find_response_error(
        workload.sample_request(action, False), {"model": "m", "version": "1"} | content
    )


def test_decision_may_change_only_with_model_version():
    workload = Workload(MODEL_METADATA, batch_rows=4)
    request = workload.sample_request("decision", False)

    def check_response(version, decision):
        return workload.find_response_error(
            request, {"model": "m", "version": version, "decisions": [decision]}
        )

    assert [check_response("1", 0.5), check_response("1", 0.5 + 1e-15), check_response("2", -0.5)] == [
        None
    ] * 3
    assert "different" in check_response("1", 0.6)


def test_load_shape_user_counts():
    user_counts = {
        name: [round(10 * shape(step / 10 + 0.05)) for step in range(10)] for name, shape in SHAPES.items()
    }
    assert user_counts == {
        "steady": [10] * 10,
        "step": [2, 2, 4, 4, 6, 6, 8, 8, 10, 10],
        "spike": [1, 1, 1, 1, 10, 10, 1, 1, 1, 1],
    }
