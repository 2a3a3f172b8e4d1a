import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace


def shift_biases(model, shift):
    return replace(model, biases=model.biases + shift)


def test_reload_under_load_fails_no_request(start_server, models, points, tmp_path):
    path = tmp_path / "churn.margrave"
    versions = [shift_biases(models["rings"], shift) for shift in range(4)]
    expected_decisions = {model.version: model.decision(points).tolist() for model in versions}
    versions[0].save(path)
    stop_event, observed_versions = threading.Event(), set()

    def send_requests(connection, row_count, headers):
        while not stop_event.is_set():
            response = connection.post(
                "/decision", {"instances": points[:row_count].tolist()}, headers
            ).read_response()
            assert response.status_code == 200
            assert response.json()["decisions"] == expected_decisions[response.json()["version"]][:row_count]
            observed_versions.add(response.json()["version"])

    def get_load_errors(cause):
        return [
            line for line in server.get_log_events("model file refused") if cause in line["cause"].lower()
        ]

    with start_server(path) as server, ThreadPoolExecutor() as pool:
        clients = [
            pool.submit(send_requests, server.open_connection(), row_count, headers)
            for row_count, headers in [(1, ""), (300, ""), (2, "Content-Encoding: identity\r\n")]
        ]
        try:
            server.wait_until(lambda: versions[0].version in observed_versions)
            versions[1].save(path)
            server.wait_until(lambda: versions[1].version in observed_versions)

            versions[2].save(tmp_path / "whole")
            content = (tmp_path / "whole").read_bytes()
            path.write_bytes(content[: len(content) // 2])
            [*_, load_error] = server.wait_until(lambda: get_load_errors("truncated"))
            assert server.get("/model").json()["version"] == load_error["serving"] == versions[1].version
            assert server.get("/readyz").status_code == 200
            assert server.get_metric("margrave_reloads_total", result="failure") >= 1
            assert server.get_metric("margrave_model_file_refused", model="churn") == 1

            path.write_bytes(content)
            server.wait_until(lambda: versions[2].version in observed_versions)
            path.unlink()
            server.wait_until(lambda: get_load_errors("cannot read"))
            versions[3].save(path)
            server.wait_until(lambda: versions[3].version in observed_versions)
        finally:
            stop_event.set()
        for client in clients:
            client.result()
        server.wait_until(lambda: server.get_metric("margrave_model_file_refused") == 0)
        assert server.get_metric("margrave_model_info") == 1
        assert server.get_metric("margrave_model_info", version=versions[3].version) == 1
        assert server.get("/models/churn/model").json()["name"] == "churn"


def test_kubernetes_volume_updates_add_replace_and_remove_models(start_server, models, tmp_path):
    def update_volume(generation, **files):
        (tmp_path / generation).mkdir()
        for name, model in files.items():
            model.save(tmp_path / generation / f"{name}.margrave")
        (tmp_path / "..data_tmp").symlink_to(generation)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        for link in (tmp_path / f"{name}.margrave" for name in files):
            if not link.is_symlink():
                link.symlink_to(f"..data/{link.name}")

    def get_served_versions():
        return {model["name"]: model["version"] for model in server.get("/models").json()["models"]}

    first_model, second_model = models["rings"], shift_biases(models["rings"], 1)
    body = {"instances": [[0, 0, 0]]}
    (tmp_path / "notes.txt").write_text("not a model")
    (tmp_path / "broken.margrave").write_text("not a model")
    with start_server(tmp_path) as server:
        assert server.get("/healthz").status_code == server.get("/docs").status_code == 200
        assert server.get("/readyz").status_code == server.post("/predict", json=body).status_code == 503
        assert [line["model"] for line in server.get_log_events("model file refused")] == ["broken"]

        (tmp_path / "broken.margrave").unlink()
        update_volume("..1", a=first_model)
        server.wait_until(lambda: server.get("/readyz").status_code == 200)
        assert server.post("/predict", json=body).json()["model"] == "a"
        update_volume("..2", **{"a": second_model, "b é": first_model})
        server.wait_until(
            lambda: get_served_versions() == {"a": second_model.version, "b é": first_model.version}
        )
        assert server.post("/models/b é/predict", json=body).json()["model"] == "b é"
        update_volume("..3", **{"b é": first_model})
        server.wait_until(lambda: get_served_versions() == {"b é": first_model.version})
        assert server.post("/models/a/predict", json=body).status_code == 404
        server.wait_until(lambda: 'model="a"' not in server.get("/metrics").text)
