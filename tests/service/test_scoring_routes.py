import gzip
import json
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

ROW = {"age": 41, "region": "EU", "member": True}


def post_instances(server, model, instances, action="predict", **options):
    return server.post(f"/models/{model}/{action}", json={"instances": instances, **options})


def assert_error_response(response, status=422):
    """Assert that `response` is a JSON error with `status`, and return its message."""
    assert response.status_code == status, response.text
    assert list(response.json()) == ["error"]
    return response.json()["error"]


@pytest.mark.parametrize("name", ["rings", "cubic", "height", "novelty"])
@pytest.mark.parametrize("row_count", [0, 1, 64, 5000, 20_000])
def test_responses_match_library_exactly(shared_server, models, name, row_count):
    model, rows = models[name], np.random.default_rng(row_count).normal(size=(row_count, 3))
    expected = {"predictions": model.predict(rows).tolist(), "model": name, "version": model.version}
    response = post_instances(shared_server, name, rows.tolist()).json()
    assert response == expected
    assert list(map(type, response["predictions"])) == list(map(type, expected["predictions"]))
    assert (
        post_instances(shared_server, name, rows.tolist(), "decision").json()["decisions"]
        == model.decision(rows).tolist()
    )


def test_multithreaded_request_preserves_row_order(shared_server, models, points):
    response = post_instances(shared_server, "slow", points.tolist(), "decision").json()
    assert response["decisions"] == models["slow"].decision(points).tolist()
    assert response["classes"] == [False, True]


@pytest.mark.parametrize("repeat_count", [1, 60])
def test_named_rows_probabilities_and_pairs(shared_server, models, customers, repeat_count):
    model, rows = models["plans"], customers.to_dict("records") * repeat_count
    response = post_instances(shared_server, "plans", rows, probabilities=True).json()
    assert response["classes"] == ["free", "gold", "plus"]
    assert response["predictions"] == model.predict(rows).tolist()
    assert response["probabilities"] == model.probabilities(rows).tolist()
    response = post_instances(shared_server, "plans", rows, "decision", pairwise=True).json()
    assert response["decisions"] == model.decision(rows, pairwise=True).tolist()
    assert response["pairs"] == [["free", "gold"], ["free", "plus"], ["gold", "plus"]]


@pytest.mark.parametrize("row_count", [1, 400, 4000])
def test_date_text_and_vector_features_match_library_exactly(shared_server, models, tickets, row_count):
    frame = tickets.iloc[np.arange(row_count) % len(tickets)]
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    expected = models["tickets"].decision(frame).tolist()
    for instances in rows, [list(row.values())[:-1] for row in rows]:
        assert post_instances(shared_server, "tickets", instances, "decision").json()["decisions"] == expected


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("opened", "soon"),
        ("embedding", [1, 2]),
        ("embedding", [1, 2, 3, np.nan]),
        ("message", ["a"]),
        ("country", np.nan),
    ],
)
def test_invalid_date_text_or_vector_error_names_field(shared_server, models, field, value):
    row = models["tickets"].encoder.get_example()
    response = shared_server.post(
        "/models/tickets/predict", content=json.dumps({"instances": [row, row | {field: value}]})
    )
    assert f"Row 1, field '{field}'" in assert_error_response(response)


def test_nan_in_text_or_ignored_field_is_accepted(shared_server, models):
    row = models["tickets"].encoder.get_example() | {"message": 'help "NaN, Infinity\\" fire'}
    response = shared_server.post(
        "/models/tickets/decision", content=json.dumps({"instances": [row | {"other": np.nan}]})
    )
    assert response.json()["decisions"] == models["tickets"].decision([row]).tolist()


def test_equivalent_row_representations_give_same_response(shared_server):
    equivalent_rows = [ROW, [41, "EU", True], {"member": True, "extra": [1], "region": " eu ", "age": 41.0}]
    equivalent_rows.append({name.upper(): value for name, value in ROW.items()})
    responses = [post_instances(shared_server, "plans", [row], "decision").json() for row in equivalent_rows]
    assert all(response == responses[0] and "warnings" not in response for response in responses)
    assert (
        post_instances(shared_server, "plans", equivalent_rows, "decision").json()["decisions"]
        == responses[0]["decisions"] * 4
    )


@given(
    st.lists(st.lists(st.floats(-1e6, 1e6), min_size=3, max_size=3), min_size=1, max_size=5), st.booleans()
)
def test_arbitrary_rows_match_library_decisions(shared_server, models, rows, use_field_names):
    body = {
        "instances": [dict(zip(["x0", "x1", "x2"], row, strict=True)) for row in rows]
        if use_field_names
        else rows
    }
    response = shared_server.post("/models/rings/decision", json=body)
    assert response.json()["decisions"] == models["rings"].decision(rows).tolist()


def test_sparse_rows_use_training_index_base_and_allow_extra_columns(shared_server, models):
    rows = [{"indices": [2, 9], "values": [1, 0.5]}, {"indices": [2, 9, 9000], "values": [1, 0.5, 2]}]
    dense = [0, 1, 0, 0, 0, 0, 0, 0, 0.5] + [0] * 390
    in_range_decision, extra_column_decision, dense_decision = post_instances(
        shared_server, "words", [*rows, dense], "decision"
    ).json()["decisions"]
    model = models["words"]
    assert in_range_decision == dense_decision == model.decision([dense])[0]
    assert extra_column_decision - model.biases[0] == pytest.approx(
        (in_range_decision - model.biases[0]) * np.exp(-4 * model.kernel.gamma)
    )


def test_imputed_unseen_and_out_of_support_rows_are_reported_and_counted(shared_server):
    series = [
        ("margrave_filled_cells_total", {"feature": "age"}),
        ("margrave_unseen_categories_total", {"feature": "region"}),
        ("margrave_far_rows_total", {}),
        ("margrave_rows_total", {}),
        ("margrave_predictions_total", {}),
    ]

    def get_counters():
        return np.array([shared_server.get_metric(name, model="plans", **labels) for name, labels in series])

    initial_counters = get_counters()
    rows = [ROW | {"age": None}, ROW | {"age": None, "region": "Mars"}, ROW | {"age": 41_000}, ROW]
    unseen_warning, imputed_warning = post_instances(shared_server, "plans", rows).json()["warnings"]
    assert "'region'" in unseen_warning
    assert "'age'" in imputed_warning
    assert "2 rows" in imputed_warning
    assert (get_counters() - initial_counters).tolist() == [2, 1, 1, 4, 4]


def test_out_of_vocabulary_texts_are_reported_and_counted(shared_server, models):
    row = models["tickets"].encoder.get_example() | {"agent": "Person1"}
    rows = [row | {"message": message} for message in ("sehr gut", "help bitte", "kaputt")]
    warnings = post_instances(shared_server, "tickets", rows).json()["warnings"]
    assert "Field 'message': only unseen words in 2 rows, encoded as an empty text." in warnings
    assert (
        shared_server.get_metric("margrave_unseen_categories_total", model="tickets", feature="message") >= 2
    )


def test_predictions_are_counted_by_class(shared_server):
    def get_counters():
        metric_name = "margrave_predictions_total"
        return np.array(
            [
                shared_server.get_metric(metric_name, model="novelty", **{"class": name})
                for name in ("1", "-1")
            ]
        )

    initial_counters = get_counters()
    assert post_instances(shared_server, "novelty", [[0, 0, 0], [9, 9, 9], [9, 0, 9]]).json()[
        "predictions"
    ] == [1, -1, -1]
    assert (get_counters() - initial_counters).tolist() == [1, 2]


@pytest.mark.parametrize("valid_row_count", [2, 40_000])
@pytest.mark.parametrize(
    ("invalid_row", "expected_message"),
    [
        ("[1, 2]", "takes 3"),
        ('[1, "two", 3]', "'x1'"),
        ('[1, "nan", 3]', "'x1'"),
        ("[1, 2, NaN]", "'x2'"),
        ('{"x0": 1, "x1": -Infinity, "x2": 3}', "'x1'"),
        ("[1, 1e999, 3]", "'x1'"),
        ("[1, 2, 1e300]", "'x2'"),
        ('{"x0": 1, "x2": 3}', "'x1'"),
        ("7", "list"),
    ],
)
def test_invalid_row_error_names_row_and_field(shared_server, valid_row_count, invalid_row, expected_message):
    body = '{"instances": [' + "[0.25, 0.5, 0.75], " * valid_row_count + invalid_row + "]}"
    message = assert_error_response(shared_server.post("/models/cubic/predict", content=body))
    assert f"row {valid_row_count}" in message.lower()
    assert expected_message in message


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"age=41", 400),
        (b'{"instances": [[1, 2, 3]]', 400),
        (b'{"instances": [["\xff", 2, 3]]}', 400),
        pytest.param(b'{"instances": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, id="deep"),
        (b"[[1, 2, 3]]", 422),
        (b'{"rows": [[1, 2, 3]]}', 422),
        (b'{"instances": [[1, 2, 3]], "probabilities": true}', 422),
        pytest.param(b'{"instances": [' + b"[]," * 100_000 + b"[]]}", 413, id="rows"),
        pytest.param(b'{"instances": [[' + b"[]," * 4_000_000 + b"[]]]}", 413, id="containers"),
        pytest.param(b'{"instances": [' + b"1," * 1_000_000 + b"1]}", 422, id="flat"),
        pytest.param(b'{"instances": [[' + b"0.125," * 800_000 + b"1]]}", 413, id="one-long-row"),
    ],
)
def test_invalid_body_returns_expected_status(shared_server, body, status):
    assert_error_response(shared_server.post("/models/rings/predict", content=body), status)


def test_bom_chunked_gzip_and_h2c_upgrade_requests_are_accepted(shared_server):
    path, body = "/models/rings/predict", b'{"instances": [[0, 0, 0], [2, 1, 0]]}'
    h2c_upgrade_headers = (
        "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    )
    responses = [
        shared_server.post(path, content=b"\xef\xbb\xbf" + body),
        shared_server.post(path, content=iter([body[:9], body[9:]])),
        shared_server.post(path, content=gzip.compress(body), headers={"Content-Encoding": "gzip"}),
        shared_server.open_connection().post(path, body, h2c_upgrade_headers).read_response(),
    ]
    assert [response.json()["predictions"] for response in responses] == [[False, True]] * 4
    assert_error_response(
        shared_server.post(path, content=gzip.compress(body)[:-9], headers={"Content-Encoding": "gzip"}), 400
    )


@pytest.mark.parametrize("padding_bytes", [0, 2**13], ids=["encoded-together", "encoded-apart"])
@pytest.mark.parametrize("invalid_index", [None, 5])
def test_queued_requests_are_batched_and_errors_are_isolated(
    shared_server, models, points, padding_bytes, invalid_index
):
    def get_counters():
        return np.array(
            [
                shared_server.get_metric(f"margrave_batch_requests_{suffix}", model="cubic")
                for suffix in ("count", "sum")
            ]
        )

    connections = [shared_server.open_connection() for _ in range(12)]
    for connection in connections:  # Ensure that the server has accepted every connection.
        connection.post("/models/cubic/decision", {"instances": [[0, 0, 0]]}).read_response()
    initial_counters = get_counters()
    shared_server.process.send_signal(signal.SIGSTOP)
    try:
        for index, connection in enumerate(connections):
            last_row = [0, 1, 0] if index % 2 else {"indices": [1], "values": [1]}
            rows = [points[index].tolist(), [0, 1e300, 0] if index == invalid_index else last_row]
            connection.post(
                "/models/cubic/decision", json.dumps({"instances": rows}).encode() + b" " * padding_bytes
            )
    finally:
        shared_server.process.send_signal(signal.SIGCONT)
    for index, connection in enumerate(connections):
        if index == invalid_index:
            assert "row 1, field 'x1'" in assert_error_response(connection.read_response()).lower()
        else:
            assert (
                connection.read_response().json()["decisions"]
                == models["cubic"].decision([points[index], [0, 1, 0]]).tolist()
            )
    batch_count, request_count = get_counters() - initial_counters
    assert request_count == 11 if invalid_index else (request_count == 12 and batch_count <= 2)
