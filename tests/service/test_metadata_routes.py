"""Model metadata, the OpenAPI schema, the documentation page and routing errors."""

import subprocess

import pytest
import schemathesis
from bs4 import BeautifulSoup
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from loadtests.workload import Workload


def test_model_metadata_contains_no_training_rows(shared_server, models, customers):
    metadata = shared_server.get("/models/plans/model").json()
    assert metadata["version"] == models["plans"].version
    assert (metadata["name"], metadata["task"], metadata["kernel"]) == ("plans", "classify", "rbf")
    assert metadata["classes"] == ["free", "gold", "plus"]
    assert metadata["support_vectors"] == models["plans"].support_vectors.shape[0]
    assert metadata["support_vectors"] == shared_server.get_metric("margrave_support_vectors", model="plans")
    features = [(feature["name"], feature["type"]) for feature in metadata["features"]]
    assert features == [("age", "number"), ("region", "category"), ("member", "boolean")]
    assert metadata["example"] not in customers.drop(columns="plan").to_dict("records")


def test_metadata_lists_date_text_and_vector_features(shared_server):
    assert shared_server.get("/models/tickets/model").json()["features"] == [
        {"name": "opened", "type": "date"},
        {"name": "message", "type": "text"},
        {"name": "embedding", "type": "vector", "size": 4},
        {"name": "agent", "type": "category", "categories": [], "unlisted_categories": 40},
        {"name": "country", "type": "category", "categories": ["France", "Spain"], "unlisted_categories": 1},
        {"name": "amount", "type": "number"},
    ]


def test_no_route_exposes_rare_categories_long_lists_or_vocabulary(shared_server):
    example = shared_server.get("/models/tickets/model").json()["example"]
    rows = [example, example | {"agent": "nobody"}, example | {"country": [1]}, {}]
    responses = [
        shared_server.post(f"/models/tickets/{action}", json={"instances": [row]})
        for row in rows
        for action in ("predict", "explain")
    ]
    assert [response.status_code for response in responses] == [200] * 4 + [422] * 4
    paths = ("/models/tickets/model", "/v2/models/tickets", "/docs", "/openapi.json", "/metrics")
    response_text = " ".join(response.text for response in [*responses, *map(shared_server.get, paths)])
    assert "France" in response_text
    assert not [secret for secret in ("Person", "Tuvalu", "xylophone") if secret in response_text]


def test_all_openapi_examples_succeed(shared_server, models):
    assert [model["name"] for model in shared_server.get("/models").json()["models"]] == sorted(models)
    paths = shared_server.get("/openapi.json").json()["paths"]
    post_operations = {path: methods["post"] for path, methods in paths.items() if "post" in methods}
    assert len(post_operations) == 6 * len(models) - 2  # The polynomial kernel has no explain routes.
    for path, operation in post_operations.items():
        example = operation["requestBody"]["content"]["application/json"]["example"]
        assert shared_server.post(path, json=example).status_code == 200, path


def test_docs_page_escapes_fields_and_loads_no_external_resources(shared_server):
    page = BeautifulSoup(
        shared_server.get("/", headers={"Accept": "text/html"}, follow_redirects=True).text, "html.parser"
    )
    assert "region" in [code.text for code in page.select("td code")]
    assert "<b>Süd</b>" in page.text
    assert not page.select("b, [src], link")
    for form in page.select("form"):
        assert shared_server.post(form.button["value"][1:], content=form.textarea.text).status_code == 200
    curl_command = next(pre.text for pre in page.select("pre") if "/plans/" in pre.text)
    stdout = subprocess.run(
        f"{curl_command} --noproxy '*'", shell=True, capture_output=True, check=True
    ).stdout
    assert stdout.startswith(b'{"predictions":["')


def test_docs_page_links_resolve_with_trailing_slash(shared_server):
    response = shared_server.get("/docs/", follow_redirects=True)
    link = BeautifulSoup(response.text, "html.parser").a["href"]
    assert "openapi" in shared_server.get(response.url.join(link)).json()


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/nowhere", 404),
        ("GET", "/models/nobody/model", 404),
        ("POST", "/models/nobody/predict", 404),
        ("POST", "/models/..%2Frings/predict", 404),
        ("POST", "/predict", 404),
        ("GET", "/models/rings/predict", 405),
        ("DELETE", "/healthz", 405),
    ],
)
def test_unknown_route_or_method_returns_json_error(shared_server, method, path, status):
    response = shared_server.client.request(method, path)
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert response.headers["x-request-id"]


def test_clients_cannot_add_metric_series(shared_server):
    def get_series_after_invalid_requests(suffix):
        shared_server.get(f"/junk{suffix}")
        shared_server.get(f"/models/junk{suffix}/model")
        shared_server.post(f"/models/junk{suffix}/predict")
        row = {"age": 1, "member": None, "region": f"junk{suffix}", f"junk{suffix}": 1}
        shared_server.post("/models/plans/predict", json={"instances": [row]})
        shared_server.get("/metrics")
        return {line.rpartition(" ")[0] for line in shared_server.get("/metrics").text.splitlines()}

    assert get_series_after_invalid_requests(1) == get_series_after_invalid_requests(2)
    assert shared_server.get_metric(
        "margrave_request_duration_seconds_count", route="/models/{name}/predict", status="404"
    )
    assert 'le="5e-05"' in shared_server.get("/metrics").text


def test_server_does_not_load_training_or_plotting_libraries(shared_server):
    psutil = pytest.importorskip("psutil")
    mapped_paths = " ".join(region.path for region in psutil.Process(shared_server.process.pid).memory_maps())
    assert "/numpy/" in mapped_paths
    assert not [name for name in ("/sklearn/", "polars", "/pandas/", "/matplotlib/") if name in mapped_paths]


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize(
    "path",
    [
        "/models/plans/predict",
        "/models/cubic/decision",
        "/v2/models/tickets/infer",
        "/models/tickets/explain",
    ],
)
def test_schemathesis_finds_no_server_error(shared_server, path, mode):
    schema = schemathesis.openapi.from_url(f"{shared_server.url}/openapi.json")
    operation = schema[path]["POST"]

    @settings(max_examples=20, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    @given(operation.as_strategy(generation_mode=mode))
    def check_case(case):
        case.call_and_validate(
            checks=[not_a_server_error, status_code_conformance, response_schema_conformance]
        )

    check_case()


@pytest.mark.parametrize("name", ["tickets", "plans", "words"])
def test_load_test_requests_get_valid_responses(shared_server, name):
    workload = Workload(shared_server.get(f"/models/{name}/model").json(), batch_rows=20)
    for action in ("predict", "decision"):
        request = workload.sample_request(action, is_batch=True)
        response = shared_server.post(f"/models/{name}/{action}", content=request.body).json()
        assert workload.find_response_error(request, response) is None
    assert len(set(map(str, response["decisions"]))) > 10
