import numpy as np
import pytest


def post_explain(server, model, instances, **options):
    return server.post(f"/models/{model}/explain", json={"instances": instances, **options})


@pytest.mark.parametrize("name", ["rings", "height", "novelty"])
@pytest.mark.parametrize("row_count", [0, 1, 300])
def test_explanations_match_library_and_sum_to_decision(shared_server, models, points, name, row_count):
    model, rows = models[name], points[:row_count]
    response = post_explain(shared_server, name, rows.tolist()).json()
    assert (response["model"], response["version"]) == (name, model.version)
    explanation = model.explain(rows)
    assert response["explanations"] == [
        {
            "prediction": label,
            "base": base,
            "contributions": dict(zip(["x0", "x1", "x2"], values, strict=True)),
        }
        for label, base, values in zip(
            model.predict(rows).tolist(), explanation.base_values, explanation.values, strict=True
        )
    ]
    totals = [row["base"] + sum(row["contributions"].values()) for row in response["explanations"]]
    np.testing.assert_allclose(totals, model.decision(rows), atol=1e-8)


def test_top_keeps_largest_contributions_and_multiclass_reports_runner_up(shared_server):
    row = {"age": 70, "region": None, "member": True}
    [full_explanation], [top] = (
        post_explain(shared_server, "plans", [row], top=top).json()["explanations"] for top in (None, 1)
    )
    assert (full_explanation["prediction"], full_explanation["runner_up"]) == ("gold", "plus")
    assert top["contributions"] == {"age": max(full_explanation["contributions"].values(), key=abs)}
    assert "'region'" in post_explain(shared_server, "plans", [row]).json()["warnings"][0]


def test_text_explanation_lists_only_words_in_the_row(shared_server, models):
    row = models["tickets"].encoder.get_example() | {"message": "fire"}
    [explanation] = post_explain(shared_server, "tickets", [row]).json()["explanations"]
    assert list(explanation["words"]["message"]) == ["fire"]
    assert explanation["words"]["message"]["fire"] > 0


def test_sparse_rows_with_unknown_columns(shared_server, models):
    rows = [{"indices": [2, 9000], "values": [1, 2]}]
    [explanation] = post_explain(shared_server, "words", rows).json()["explanations"]
    assert explanation["base"] + sum(explanation["contributions"].values()) == pytest.approx(
        models["words"].decision(rows)[0]
    )


@pytest.mark.parametrize(
    ("model", "row", "top", "expected_message"),
    [
        ("cubic", [0, 0, 0], None, "--kernel"),
        ("rings", [0, 0, 0], 0, "top"),
        ("rings", [0, "a", 0], 1, "'x1'"),
    ],
)
def test_invalid_explain_request_returns_422(shared_server, model, row, top, expected_message):
    response = post_explain(shared_server, model, [row], top=top)
    assert (response.status_code, expected_message in response.json()["error"]) == (422, True)
