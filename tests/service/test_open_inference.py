import json

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

import margrave


@pytest.fixture(scope="module")
def client(shared_server):
    with triton.InferenceServerClient(f"127.0.0.1:{shared_server.port}") as client:
        yield client


def build_input_tensor(name, array, binary=True):
    infer_input = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return infer_input.set_data_from_numpy(array, binary_data=binary)


def post_infer(server, model, shape, data, **fields):
    inputs = [{"name": "input", "shape": shape, "datatype": "FP64", "data": data}]
    return server.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **fields})


def test_health_and_metadata(shared_server, client, models):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("plans", models["plans"].version)
    assert not client.is_model_ready("plans", "0123456789ab")
    assert not client.is_model_ready("nobody")
    assert shared_server.get("/v2/health/live").json() == {"live": True}
    assert shared_server.get("/v2/health/ready").json() == {"ready": True}
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("plans")
    assert [
        (input_metadata["name"], input_metadata["datatype"], input_metadata["shape"])
        for input_metadata in metadata["inputs"]
    ] == [
        ("age", "FP64", [-1]),
        ("region", "BYTES", [-1]),
        ("member", "BOOL", [-1]),
    ]
    assert metadata["outputs"][0] == {"name": "predict", "datatype": "BYTES", "shape": [-1]}


@pytest.mark.parametrize("name", ["rings", "cubic", "height", "novelty"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
def test_tritonclient_with_default_options(client, models, points, name, dtype):
    rows = points.astype(dtype)
    predictions = client.infer(name, [build_input_tensor("x", rows)]).as_numpy("predict")
    expected = models[name].predict(rows)
    np.testing.assert_array_equal(predictions, expected, strict=True)


@pytest.mark.parametrize("offset", range(8))
def test_binary_tensors_at_every_alignment(client, models, points, offset):
    outputs = [triton.InferRequestedOutput("decision")]
    result = client.infer(
        "rings", [build_input_tensor("input", points)], outputs=outputs, request_id="x" * (offset + 1)
    )
    np.testing.assert_array_equal(result.as_numpy("decision"), models["rings"].decision(points))
    assert result.get_response()["id"] == "x" * (offset + 1)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_input_per_column(client, models, customers, binary, shape):
    columns = {name: customers[name].to_numpy().reshape(shape) for name in ("region", "member", "age")}
    inputs = [build_input_tensor(name, column, binary) for name, column in columns.items()]
    outputs = [triton.InferRequestedOutput(name, binary) for name in ("probabilities", "predict", "decision")]
    result, model = client.infer("plans", inputs, outputs=outputs), models["plans"]
    assert result.as_numpy("predict").astype(str).tolist() == model.predict(customers).tolist()
    np.testing.assert_array_equal(result.as_numpy("decision"), model.decision(customers))
    np.testing.assert_array_equal(result.as_numpy("probabilities"), model.probabilities(customers))


@pytest.mark.parametrize("row_count", [1, 20_000])
@pytest.mark.parametrize("nested", [False, True])
def test_json_matrices_flat_or_nested(shared_server, models, row_count, nested):
    rows = np.random.default_rng(0).normal(size=(row_count, 3)).tolist()
    rows[-1][1] = None
    data = rows if nested else [value for row in rows for value in row]
    response = post_infer(shared_server, "rings", [row_count, 3], data, outputs=[{"name": "decision"}]).json()
    assert response["outputs"][0]["data"] == models["rings"].decision(rows).tolist()
    assert "'x1'" in response["parameters"]["warnings"]


@pytest.mark.parametrize("binary", [True, False])
def test_inputs_from_metadata_produce_all_outputs(client, models, tickets, binary):
    metadata, model = client.get_model_metadata("tickets"), models["tickets"]
    rows = tickets if binary else tickets.dropna()  # In a binary tensor NaN is a missing value.
    inputs = [
        build_input_tensor(
            input_metadata["name"],
            np.array(rows[input_metadata["name"]].tolist(), triton_to_np_dtype(input_metadata["datatype"])),
            binary,
        )
        for input_metadata in metadata["inputs"]
    ]
    result = client.infer("tickets", inputs)
    names = [output["name"] for output in result.get_response()["outputs"]]
    assert names == [output["name"] for output in metadata["outputs"]] == ["predict", "decision", "pairwise"]
    np.testing.assert_array_equal(result.as_numpy("decision"), model.decision(rows))
    assert ("parameters" in result.get_response()) == binary


def test_nan_in_binary_tensor_is_missing_value(client, models):
    result = client.infer("rings", [build_input_tensor("input", np.array([[1, np.nan, 2]]))])
    assert result.as_numpy("decision") == models["rings"].decision([[1, None, 2]])
    assert "'x1'" in result.get_response()["parameters"]["warnings"]


def test_predict_proba_is_alias_for_probabilities(shared_server, models):
    [output] = post_infer(
        shared_server, "plans", [1, 3], [70, "NA", False], outputs=[{"name": "predict_proba"}]
    ).json()["outputs"]
    assert (output["name"], output["shape"]) == ("predict_proba", [1, 3])
    assert output["data"] == models["plans"].probabilities([[70, "NA", False]])[0].tolist()


def test_kserve_v1(shared_server, models):
    body, version = {"instances": [[0, 0, 0], [2, 1, 0]]}, models["rings"].version
    assert shared_server.get("/").json() == {"status": "alive"}
    assert shared_server.get("/v1/models").json() == {"models": sorted(models)}
    assert shared_server.get("/v1/models/rings").json() == {"name": "rings", "ready": True}
    for request_body in body, {"inputs": body["instances"]}:
        response = shared_server.post("/v1/models/rings:predict", json=request_body).json()
        assert response == {"predictions": [False, True], "model": "rings", "version": version}
    explain_response = shared_server.post("/models/rings/explain", json=body).json()
    assert shared_server.post("/v1/models/rings:explain", json=body).json() == explain_response | {
        "predictions": [False, True]
    }
    for path in ("rings", "rings:train", "nobody:predict"):
        assert shared_server.post(f"/v1/models/{path}", json=body).status_code == 404
    assert (
        shared_server.get_metric(
            "margrave_request_duration_seconds_count", route="/v1/models/{name}:predict", model="rings"
        )
        >= 2
    )


def test_matrix_accepts_categories_or_one_hot_columns(shared_server, models):
    row = [70, "NA", False]
    encoded = models["plans"].encoder.encode([row]).matrix.tolist()
    for column_count, data in (3, row), (3, [row]), (5, encoded), (5, encoded[0]):
        assert post_infer(shared_server, "plans", [1, column_count], data).json()["outputs"][0]["data"] == [
            "gold"
        ]


@pytest.mark.parametrize("regions", [["EU", "NA"], ["EU", None]], ids=["with-its-target", "without"])
def test_one_hot_columns_are_distinguished_from_raw_table_of_equal_width(start_server, tmp_path, regions):
    table = pd.DataFrame({"age": [5, 5, 9, 9] * 9, "region": regions * 18, "stays": [True, False] * 18})
    model = margrave.train(table, "stays")
    model.save(tmp_path / "stays.margrave")
    expected = model.decision([{"age": 7, "region": "EU"}]).tolist()
    with start_server(tmp_path) as server:
        columns = server.get("/v2/models/stays").json()["parameters"]["encoded_columns"]
        row = [{"age": 7, "region=EU": 1}.get(column, 0) for column in columns]
        for column_count, data in (len(row), row), (len(row), [row]), (2, [7, "EU"]), (2, [[7, "EU"]]):
            response = post_infer(
                server, "stays", [1, column_count], data, outputs=[{"name": "decision"}]
            ).json()
            assert (response["outputs"][0]["data"], response.get("parameters")) == (expected, None)


def test_large_compressed_request_reports_invalid_row_index(client, models):
    rows = np.random.default_rng(0).normal(size=(30_000, 3))
    result = client.infer(
        "rings", [build_input_tensor("input", rows)], request_compression_algorithm="deflate"
    )
    np.testing.assert_array_equal(result.as_numpy("predict"), models["rings"].predict(rows))
    rows[29_000, 2] = np.inf
    with pytest.raises(InferenceServerException, match="Row 29000, field 'x2'"):
        client.infer("rings", [build_input_tensor("input", rows)])


@pytest.mark.parametrize(
    ("shape", "data", "status"),
    [
        ([1, 2], [1, 2], 422),
        ([2, 3], [1, 2, 3], 422),
        ([2, 3], [[1, 2, 3, 4], [5, 6]], 422),
        ([1, 3], [1, "two", 3], 422),
        ([1, 3], None, 422),
        ([1, 3], [[1, [2], 3]], 422),
        ([1, 3, 1], [1, 2, 3], 422),
        ([-1, 3], [1, 2, 3], 422),
        ([2**30, 3], [1, 2, 3], 413),
    ],
)
def test_invalid_tensor_shape_or_data_is_rejected(shared_server, shape, data, status):
    assert post_infer(shared_server, "rings", shape, data).status_code == status


def test_nan_in_json_tensor_error_names_row_and_field(shared_server):
    input_tensor = {"name": "input", "shape": [2, 3], "datatype": "FP64", "data": [1, 2, 3, 4, np.nan, 6]}
    response = shared_server.post("/v2/models/rings/infer", content=json.dumps({"inputs": [input_tensor]}))
    assert (response.status_code, "Row 1, field 'x1'" in response.text) == (422, True)


@settings(max_examples=150)
@given(
    model=st.sampled_from(["rings", "plans"]),
    names=st.sampled_from([["input"], ["age"], ["age", "region", "member"], ["x0", "x1", "x2"]]),
    shape=st.lists(st.integers(0, 5), min_size=1, max_size=2),
    datatype=st.sampled_from(["BYTES", "BOOL", "FP16", "FP64", "UINT64"]),
    data=st.sampled_from([0, 1, 3, 4, 6, 8, 24, 40]).flatmap(
        lambda size: st.binary(min_size=size, max_size=size)
    ),
    length_error=st.sampled_from([0, 0, 0, 1, -1, 10**30]),
)
def test_arbitrary_binary_tensors_cause_no_server_error(
    shared_server, model, names, shape, datatype, data, length_error
):
    common_fields = {"shape": shape, "datatype": datatype, "parameters": {"binary_data_size": len(data)}}
    json_header = json.dumps({"inputs": [{"name": name, **common_fields} for name in names]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(json_header) + length_error)}
    response = shared_server.post(
        f"/v2/models/{model}/infer", content=json_header + data * len(names), headers=headers
    )
    assert response.status_code in (200, 400, 422)
