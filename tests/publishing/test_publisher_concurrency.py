"""Publishers that are killed, and publishers that run concurrently."""

import os
import sys
from pathlib import Path

import pytest

import margrave
from deploy.processes import run_process
from margrave.publishing.stores import open_store

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the publishers are forked")


@pytest.fixture
def run_publishers(location, tmp_path):
    def run_script(mode, *models):
        paths = [tmp_path / f"{model.version}.margrave" for model in models]
        for model, path in zip(models, paths, strict=True):
            model.save(path)
        process_result = run_process(
            [sys.executable, Path(__file__).with_name("publisher_processes.py"), mode, location, *paths],
            os.environ,
        )
        return [int(line) for line in process_result.stdout.split()]

    return run_script


def test_kill_at_any_step_leaves_valid_model_and_rollback_history(location, run_publishers, model_factory):
    old, new, later = model_factory(), model_factory(), model_factory()
    [step_count] = run_publishers("kill", old, new)
    expected_histories = {old.to_bytes(): [later, old], new.to_bytes(): [later, new, old]}
    live_contents = set()
    for store in (f"{location}/{step}" for step in range(step_count)):
        live_contents.add(live_content := open_store(store).read("m.margrave").content)
        margrave.publish(later, store, name="m")
        assert [entry.version for entry in margrave.history(store)] == [
            model.version for model in expected_histories[live_content]
        ]
        for expected in expected_histories[live_content][1:]:
            assert margrave.rollback(store, "m").version == expected.version
        assert not list(Path(store).rglob("*.part"))
    assert live_contents == set(expected_histories)


def test_concurrent_publishers_are_checked_against_replaced_model(location, run_publishers, model_factory):
    models = [model_factory(accuracy=accuracy) for accuracy in (0.7, 0.9, 0.8, 0.9, 0.7, 0.9, 0.8, 0.9)]
    exit_codes = run_publishers("race", *models)
    assert set(exit_codes) <= {0, 4}
    history = margrave.history(location)
    assert {entry.version for entry in history} == {
        model.version for model, exit_code in zip(models, exit_codes, strict=True) if exit_code == 0
    }
    assert {entry.how for entry in history} == {"published"}
    scores = [entry.recorded.values["accuracy"] for entry in history]
    assert scores == sorted(scores, reverse=True)
    assert scores[:4] == [0.9] * 4
    for earlier_entry in history[1:]:
        assert margrave.rollback(location, "m").version == earlier_entry.version
