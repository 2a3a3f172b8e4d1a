"""Server startup, shutdown, authentication and TLS."""

import shutil
import signal
import socket
import ssl
import subprocess
import sys
from dataclasses import fields
from unittest.mock import Mock

import httpx
import pytest
from cyclopts import App

from margrave.errors import InputError
from margrave.model import get_scorer
from margrave_service import command, server
from margrave_service.server_options import ServerOptions
from stopped_clock.clock import ManualClock

API_KEY = "correct-horse"
BODY = {"instances": [[0.123454321, 0, 0]]}


@pytest.fixture(scope="module")
def protected_server(start_server, model_directory, tmp_path_factory):
    key_file = tmp_path_factory.mktemp("secret") / "key"
    key_file.write_text(f"{API_KEY}\n")
    with start_server(
        model_directory / "rings.margrave", "--access-log", MARGRAVE_API_KEY_FILE=str(key_file)
    ) as server:
        yield server


def test_server_binds_loopback_and_probes_need_no_api_key(protected_server):
    assert protected_server.url.startswith("http://127.0.0.1:")
    for path in ("/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"):
        assert protected_server.get(path).status_code == protected_server.client.head(path).status_code == 200


@pytest.mark.parametrize(
    "route",
    ["POST /predict", "POST /models/rings/decision", "GET /model", "GET /metrics", "GET /docs", "GET /v2"],
)
def test_non_probe_routes_require_api_key(protected_server, route):
    for invalid_header in (
        "",
        "Bearer",
        f"Bearer {API_KEY}x",
        f"Bearer {API_KEY[:-1]}",
        f"Basic {API_KEY}",
        API_KEY,
    ):
        response = protected_server.client.request(
            *route.split(), json=BODY, headers={"Authorization": invalid_header}
        )
        assert (response.status_code, list(response.json())) == (401, ["error"])
        assert response.headers["www-authenticate"]
    response = protected_server.client.request(
        *route.split(), json=BODY, headers={"Authorization": f"bearer {API_KEY}"}
    )
    assert response.status_code == 200


def test_basic_auth_is_accepted_only_for_docs_page(protected_server):
    for path in ("/docs", "/docs/"):
        assert protected_server.get(path, auth=("", API_KEY), follow_redirects=True).status_code == 200
    assert protected_server.get("/docs", auth=("", "guess")).status_code == 401
    assert protected_server.post("/predict", json=BODY, auth=("", API_KEY)).status_code == 401
    for password, status in (API_KEY, 200), ("guess", 401):
        response = protected_server.post(
            "/predict", json=BODY, auth=("", password), headers={"X-Margrave-Docs": "1"}
        )
        assert response.status_code == status


def test_logs_contain_request_ids_but_no_values_or_api_key(protected_server):
    def post_predict(body, **headers):
        return protected_server.post(
            "/predict", json=body, headers={"Authorization": f"Bearer {API_KEY}"} | headers
        )

    assert post_predict(BODY, **{"X-Request-Id": "order-17"}).headers["x-request-id"] == "order-17"
    assert post_predict(BODY, **{"X-Request-Id": "x" * 200}).headers["x-request-id"] != "x" * 200
    rejected_request_id = post_predict({"instances": [["confidential", 0, 0]]}).headers["x-request-id"]
    protected_server.wait_until(lambda: rejected_request_id in protected_server.log_file.read_text())
    statuses = {line["request_id"]: line["status"] for line in protected_server.get_log_events("request")}
    assert (statuses["order-17"], statuses[rejected_request_id]) == (200, 422)
    assert not [
        secret
        for secret in ("123454321", "confidential", API_KEY)
        if secret in protected_server.log_file.read_text()
    ]


def test_sigterm_fails_readiness_finishes_accepted_requests_and_exits_0(
    start_server, model_directory, models, tmp_path
):
    # Disable uvloop, as on Windows. The other tests use it.
    (tmp_path / "uvloop.py").write_text("raise ImportError")
    clock = ManualClock(tmp_path)
    rows = [[0, 0, 0]] * int(0.5 / get_scorer(models["slow"]).row_seconds)
    timeout_options = ["--drain-delay", 1.5, "--header-timeout", 10_000, "--body-timeout", 10_000]
    with start_server(
        model_directory / "slow.margrave", "--threads", 1, *timeout_options, **clock.environment
    ) as server:
        uploading_connection, idle_connection = server.open_connection(), server.open_connection()
        request = uploading_connection.build_request("/predict", {"instances": rows})
        uploading_connection.send(request[:-5])
        scoring_connection = server.open_connection().post("/predict", {"instances": rows})
        server.wait_until(lambda: server.get_metric("margrave_rows_total"))
        server.process.send_signal(signal.SIGTERM)
        server.wait_until(lambda: server.get("/readyz").status_code == 503)
        assert (
            server.get("/v2/models/slow/ready").status_code
            == server.get("/v1/models/slow").status_code
            == 503
        )
        assert server.get("/healthz").status_code == server.post("/predict", json=BODY).status_code == 200
        assert clock.advance_until(idle_connection.is_readable, step=1) > 1.5
        assert idle_connection.socket.recv(1) == b""
        uploading_connection.send(request[-5:])
        assert [
            len(connection.read_response().json()["predictions"])
            for connection in (scoring_connection, uploading_connection)
        ] == [len(rows)] * 2
        assert server.process.wait(30) == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_mutual_tls_and_sigint_shutdown(start_server, model_directory, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    openssl_command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    san_options = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*openssl_command.split(), *san_options, "-keyout", key, "-out", cert],
        check=True,
        capture_output=True,
    )
    tls_options = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert, "--public-metrics"]
    with start_server(model_directory / "rings.margrave", *tls_options, MARGRAVE_API_KEY=API_KEY) as server:
        context = ssl.create_default_context(cafile=cert)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/healthz", verify=context, trust_env=False)
        context.load_cert_chain(cert, key)
        with httpx.Client(base_url=server.url, verify=context, trust_env=False) as client:
            assert client.get("/metrics").status_code == 200
            assert client.post("/predict", json=BODY).status_code == 401
            response = client.post("/predict", json=BODY, headers={"Authorization": f"Bearer {API_KEY}"})
            assert response.json()["predictions"] == [False]
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 130
        assert server.get_log_events("stopped")


@pytest.mark.parametrize(
    ("name", "message"),
    [("rings.margrave", "Cannot listen"), (__file__, "test_server.py"), ("../absent", "does not exist")],
)
def test_startup_failure_exits_2_with_error_message(model_directory, name, message):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = ["serve", model_directory / name, "--port", str(listener.getsockname()[1])]
        result = subprocess.run(
            [sys.executable, "-m", "margrave", *arguments], capture_output=True, text=True
        )
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_every_option_has_environment_variable(monkeypatch):
    app = App(default_command=command.serve)
    variables = {
        name for argument in app.assemble_argument_collection() for name in argument.parameter.env_var
    }
    assert variables == {
        "MARGRAVE_MODEL",
        *(f"MARGRAVE_{field.name.upper()}" for field in fields(ServerOptions)),
    }
    monkeypatch.setenv("MARGRAVE_MAX_ROWS", "7")
    monkeypatch.setenv("MARGRAVE_PORT", "1")
    monkeypatch.setenv("MARGRAVE_MODEL", "my models/a:b.margrave")
    arguments = app.parse_args(["--port", "2"])[1].arguments
    assert arguments["options"] == ServerOptions(max_rows=7, port=2)
    assert str(arguments["model"]) == "my models/a:b.margrave"


def test_invalid_server_options_are_rejected(monkeypatch, tmp_path):
    monkeypatch.setattr(server, "signal", Mock())
    for options in {"max_rows": 0}, {"body_timeout": float("nan")}, {"host": ""}, {"tls_key": tmp_path}:
        with pytest.raises(InputError, match=next(iter(options)).replace("_", "-")):
            ServerOptions(**options)
    with pytest.raises(InputError, match="TLS"):
        server.run_server(tmp_path, ServerOptions(tls_cert=tmp_path / "absent.pem"))
    monkeypatch.setenv("MARGRAVE_API_KEY", " ")
    with pytest.raises(InputError, match="API key"):
        server.run_server(tmp_path, ServerOptions())


def test_cold_jit_cache_logs_compilation(start_server, model_directory, tmp_path):
    with start_server(model_directory / "rings.margrave", NUMBA_CACHE_DIR=str(tmp_path)) as cold_server:
        assert len(cold_server.get_log_events("compiling for this CPU")) == 1
