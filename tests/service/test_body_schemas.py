"""Unknown body keys and query parameters on the scoring routes."""

import json

import pytest
from litestar.testing import TestClient

import margrave
from margrave_service import create_app

ROW = {"age": 41, "region": "EU", "member": True}
BODY = {"instances": [ROW]}


@pytest.fixture(scope="module")
def client(customers, tmp_path_factory):
    path = tmp_path_factory.mktemp("options") / "plans.margrave"
    margrave.train(customers, "plan", probability=True).save(path)
    with TestClient(create_app(path)) as client:
        yield client


@pytest.mark.parametrize("prefix", ["", "/models/plans"])
@pytest.mark.parametrize("padding_bytes", [0, 2**20], ids=["small-body", "large-body"])
@pytest.mark.parametrize(
    ("route", "key", "expected"),
    [
        ("/predict", "probability", 'mean "probabilities"?'),
        ("/predict", "PROBA", 'mean "probabilities"?'),
        ("/predict", "instance", 'mean "instances"?'),
        ("/predict", "pairwise", 'mean "pairwise" on /decision?'),
        ("/predict", "a`\nb", 'accepts "instances" and "probabilities"'),
        ("/decision", "pair_wise", 'mean "pairwise"?'),
        ("/decision", "probabilities", 'mean "probabilities" on /predict?'),
        ("/explain", "top_k", 'mean "top"?'),
    ],
)
def test_unknown_body_key_is_rejected_with_nearest_name(client, prefix, padding_bytes, route, key, expected):
    response = client.post(prefix + route, content=json.dumps(BODY | {key: True}) + " " * padding_bytes)
    assert response.status_code == 422
    assert repr(key) in response.json()["error"]
    assert expected in response.json()["error"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("/predict?probabilities=true", '"probabilities".'),
        ("/models/plans/predict?api-version=1&proba", '"probabilities".'),
        ("/decision?top=2", '"top" on /explain'),
        ("/explain?%74op=2", '"top".'),
    ],
)
def test_option_in_query_string_is_rejected(client, url, expected):
    response = client.post(url, json=BODY)
    assert response.status_code == 422
    assert expected in response.json()["error"]


def test_unrelated_query_parameters_and_row_fields_are_ignored(client):
    body = {"instances": [ROW | {"probability": True}]}
    response = client.post("/predict?api-version=2024&token=abc&code=1&_=17&trace_id=9", json=body)
    assert response.json() == client.post("/predict", json=BODY).json()
    assert response.status_code == 200


@pytest.mark.parametrize(
    ("route", "valid_keys"),
    [
        ("/predict", {"probabilities"}),
        ("/decision", {"pairwise"}),
        ("/explain", {"top"}),
        ("/v1/models/plans:predict", None),
        ("/v1/models/plans:explain", None),
        ("/v2/models/plans/infer", None),
    ],
)
def test_server_and_openapi_accept_the_same_keys(client, route, valid_keys):
    operation = client.get("/openapi.json").json()["paths"][route]["post"]
    content = operation["requestBody"]["content"]["application/json"]
    schema = content["schema"]
    options = {"probabilities": True, "pairwise": True, "top": 1, "parameters": {}, "signature_name": "a"}
    for key, value in options.items():
        body = content["example"] | {key: value}
        expected = valid_keys is None or key in valid_keys
        assert (client.post(route, json=body).status_code == 200) == expected, key
        assert (schema.get("additionalProperties", True) or key in schema["properties"]) == expected, key
