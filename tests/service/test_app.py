"""The ASGI application embedded in another process: in a test client, mounted, extended and traced."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from litestar import Litestar, asgi, get
from litestar.middleware.rate_limit import RateLimitConfig
from litestar.testing import TestClient
from prometheus_client.parser import text_string_to_metric_families

import margrave
from margrave.errors import InputError
from margrave_service import create_app

BODY = {"instances": [[0, 0, 0], [2, 1, 0]]}


def get_metric_series(client, name):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return {tuple(value for _, value in sorted(sample.labels.items())): sample.value for sample in samples}


def test_applications_have_independent_keys_limits_and_metrics(model_directory, tmp_path):
    (tmp_path / "key").write_text("sesame")
    path = str(model_directory / "rings.margrave")
    apps = (
        create_app(path),
        create_app(path, api_key_file=str(tmp_path / "key")),
        create_app(path, max_rows=1),
    )
    assert {"/predict", "/decision"} <= {route.path for route in apps[0].routes}
    with (
        TestClient(apps[0]) as default_client,
        TestClient(apps[1]) as protected_client,
        TestClient(apps[2]) as limited_client,
    ):
        assert default_client.post("/predict", json=BODY).json()["predictions"] == [False, True]
        assert [
            client.post("/predict", json=BODY).status_code for client in (protected_client, limited_client)
        ] == [401, 413]
        for path, status in ("/model", 200), ("/nowhere", 404), ("/predict", 405):
            assert [client.get(path).status_code for client in (default_client, protected_client)] == [
                status,
                401,
            ]
        assert get_metric_series(default_client, "margrave_rows_total") == {("rings",): 2}
        assert get_metric_series(limited_client, "margrave_refusals_total")["rings", "too_large"] == 1
        assert (
            get_metric_series(limited_client, "margrave_request_duration_seconds_count")[
                "rings", "/predict", "413"
            ]
            == 1
        )


def test_create_app_rejects_unknown_option_and_invalid_file(model_directory):
    with pytest.raises(TypeError, match="max_row"):
        create_app(model_directory, max_row=1)
    with pytest.raises(InputError, match="test_app"):
        create_app(__file__)


def test_mounted_in_another_application(models, tmp_path, wait_until):
    models["rings"].save(tmp_path / "rings.margrave")
    svm_app = create_app(tmp_path)

    @get("/hello")
    async def get_greeting() -> str:
        return "hello"

    mount = asgi("/svm", is_mount=True, copy_scope=True)(svm_app)
    with TestClient(
        Litestar([get_greeting, mount], lifespan=[lambda _: svm_app.lifespan()], logging_config=None)
    ) as client:
        assert client.get("/hello").text == "hello"
        assert client.post("/svm/predict", json=BODY).json()["predictions"] == [False, True]
        assert client.post("/svm/models/rings/predict", json={}).status_code == 422
        not_found_response = client.get("/svm/nowhere")
        assert (
            not_found_response.status_code,
            list(not_found_response.json()),
            "x-request-id" in not_found_response.headers,
        ) == (
            404,
            ["error"],
            True,
        )
        assert 'route="other",status="404"' in client.get("/svm/metrics").text
        for path in ("/svm", "/svm/", "/svm/docs", "/svm/docs/"):
            page = client.get(path, headers={"Accept": "text/html"})
            assert (page.url.path, "/svm/predict" in page.text) == ("/svm/docs", True)
        assert client.get("/svm/openapi.json").json()["servers"] == [{"url": "."}]
        models["cubic"].save(tmp_path / "rings.margrave")
        wait_until(lambda: client.get("/svm/model").json()["kernel"] == "poly")


def test_litestar_middleware_applies_to_scoring_routes(model_directory):
    rate_limit = RateLimitConfig(("day", 1))
    with TestClient(
        create_app(model_directory / "rings.margrave", middleware=[rate_limit.middleware])
    ) as client:
        responses = [client.post("/predict", json=BODY) for _ in range(2)]
    assert [(response.status_code, "x-request-id" in response.headers) for response in responses] == [
        (200, True),
        (429, True),
    ]


def test_opentelemetry_propagates_trace_context(model_directory):
    pytest.importorskip("opentelemetry.instrumentation.asgi")
    from litestar.plugins.opentelemetry import OpenTelemetryConfig, OpenTelemetryPlugin
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    plugin = OpenTelemetryPlugin(
        OpenTelemetryConfig(tracer_provider=provider, exclude_spans=["receive", "send"])
    )
    with TestClient(create_app(model_directory / "rings.margrave", plugins=[plugin])) as client:
        client.post("/predict", json=BODY, headers={"traceparent": f"00-{7:032x}-{1:016x}-01"})
    [span] = exporter.get_finished_spans()
    assert (span.name, span.context.trace_id, span.attributes["http.status_code"]) == (
        "POST /predict",
        7,
        200,
    )


def test_not_ready_until_all_startup_models_load(model_directory, tmp_path, wait_until):
    shutil.copy(model_directory / "rings.margrave", tmp_path / "good.margrave")
    (tmp_path / "bad.margrave").write_text("damaged")
    with TestClient(create_app(tmp_path)) as client:
        assert (client.get("/readyz").status_code, get_metric_series(client, "margrave_ready")) == (
            503,
            {(): 0},
        )
        paths = ("/predict", "/models/good/predict", "/models/bad/predict")
        assert [client.post(path, json=BODY).status_code for path in paths] == [404, 200, 503]
        shutil.copy(model_directory / "rings.margrave", tmp_path / "bad.margrave")
        wait_until(lambda: client.get("/readyz").status_code == 200)
        (tmp_path / "later.margrave").write_text("damaged")
        wait_until(lambda: get_metric_series(client, "margrave_model_file_refused").get(("later",)))
        assert client.get("/readyz").status_code == 200


def test_missing_model_file_is_loaded_when_created(models, tmp_path, wait_until):
    path = tmp_path / "churn.margrave"
    with TestClient(create_app(path)) as client:
        assert [client.get(probe).status_code for probe in ("/healthz", "/readyz")] == [200, 503]
        assert client.post("/predict", json=BODY).status_code == 503
        models["rings"].save(path)
        wait_until(lambda: client.get("/readyz").status_code == 200)
        assert wait_until(lambda: get_metric_series(client, "margrave_version_changes_total")) == {
            ("churn",): 0
        }
        replace(models["rings"], biases=models["rings"].biases + 1).save(path)
        wait_until(lambda: get_metric_series(client, "margrave_version_changes_total") == {("churn",): 1})


def test_unreachable_store_keeps_models_loaded_and_history_is_not_served(models, tmp_path, wait_until):
    store = tmp_path / "store"
    (store / ".history" / "churn").mkdir(parents=True)
    models["rings"].save(store / "churn.margrave")
    models["cubic"].save(store / ".history" / "churn" / "old.margrave")
    with TestClient(create_app(store)) as client:
        assert client.get("/v1/models").json() == {"models": ["churn"]}
        store.rename(tmp_path / "away")
        wait_until(lambda: get_metric_series(client, "margrave_store_unreachable") == {(): 1})
        assert client.get("/readyz").status_code == client.post("/predict", json=BODY).status_code == 200
        (tmp_path / "away").rename(store)
        wait_until(lambda: get_metric_series(client, "margrave_store_unreachable") == {(): 0})


@pytest.mark.parametrize(("column_count", "series_count"), [(3, 3), (201, 20)])
def test_drift_metric_identifies_rescaled_feature(tmp_path, column_count, series_count):
    rng = np.random.default_rng(0)
    training_rows, request_rows = rng.normal(5, size=(2, 500, column_count))
    margrave.train(training_rows, training_rows[:, 1] > 5, kernel="linear").save(tmp_path / "m.margrave")
    with TestClient(create_app(tmp_path)) as client:
        client.post("/predict", json={"instances": request_rows.tolist()})
        assert list(get_metric_series(client, "margrave_feature_drift").values()) == [0] * series_count
        request_rows[:, 1] /= 1000
        client.post("/predict", json={"instances": request_rows.tolist()})
        drift = get_metric_series(client, "margrave_feature_drift")
        assert (len(drift), [key for key, value in drift.items() if value > 0.1]) == (
            series_count,
            [("x1", "m")],
        )
        assert get_metric_series(client, "margrave_decision_drift")["m",] > 0.1


@pytest.mark.parametrize("row_count", [2000, 30_000])
def test_drift_metric_covers_all_slices_of_sorted_request(tmp_path, row_count):
    rng = np.random.default_rng(0)
    training_rows, request_rows = rng.normal(size=(1000, 3)), rng.normal(size=(row_count, 3))
    margrave.train(training_rows, training_rows[:, 1] > 0).save(tmp_path / "m.margrave")
    request_rows = request_rows[request_rows[:, 1].argsort()]
    with TestClient(create_app(tmp_path)) as client:
        for scale, has_drift in (1, False), (100, True):
            client.post("/predict", json={"instances": (request_rows * scale).tolist()}).raise_for_status()
            for name in "margrave_feature_drift", "margrave_decision_drift":
                assert (max(get_metric_series(client, name).values()) > 0.1) == has_drift
