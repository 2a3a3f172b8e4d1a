import json
import stat
from datetime import UTC, datetime
from itertools import count

import numpy as np
import pytest

import margrave
from margrave import InputError, ModelFileError, RefusedError
from margrave.cli import main
from margrave.publishing.stores import LocalStore, open_store
from margrave.publishing.versions import MAX_RETAINED_VERSIONS


def read_live_model_bytes(location):
    return open_store(location).read("m.margrave").content


def publish_models(location, *models):
    return [margrave.publish(model, location, name="m").version for model in models]


def list_versions(location):
    return [entry.version for entry in margrave.history(location, "m")]


def test_rollback_follows_publication_history(location, model_factory):
    start = datetime.now(UTC).replace(microsecond=0)
    first, second, bad, fourth = models = [model_factory() for _ in range(4)]
    publish_models(location, first, second, bad)
    margrave.rollback(location, "m")
    publish_models(location, fourth)
    for expected in second, first:
        assert margrave.rollback(location, "m").version == expected.version
        assert read_live_model_bytes(location) == expected.to_bytes()
    with pytest.raises(InputError, match="no earlier version"):
        margrave.rollback(location, "m")
    margrave.rollback(location, "m", to=bad.version[:6])
    history = margrave.history(location)
    assert [entry.version for entry in history if entry.live] == [bad.version]
    assert sorted(entry.version for entry in history) == sorted(model.version for model in models)
    assert start <= history[0].time <= datetime.now(UTC)
    assert history[0].recorded.values == {"accuracy": 0.9}


def test_released_store_spelling_of_splits_keeps_cumulative_drop_check(tmp_path, model_factory):
    publish_models(tmp_path, *(model_factory(accuracy=score) for score in (0.9, 0.88, 0.865, 0.85)))
    index_path = tmp_path / ".history/m/versions.json"
    entry = json.loads(index_path.read_text())[0]
    assert entry["recorded"] == {
        "on": "out-of-fold",
        "values": {"accuracy": 0.85},
        "guessing": {"accuracy": 0.5},
        "beats_guessing": True,
        "validation": None,
    }
    assert entry["peak"] == {"rows": 1000, "scores": {"out-of-fold": {"accuracy": 0.9}}}
    expected_history = margrave.history(tmp_path)
    index_path.write_text(index_path.read_text().replace("out-of-fold", "out of fold"))
    assert margrave.history(tmp_path) == expected_history
    with pytest.raises(RefusedError, match=r"an earlier version's 0\.9000"):
        publish_models(tmp_path, model_factory(accuracy=0.8))


def test_republishing_live_model_is_no_op(location, model_factory):
    first, second = model_factory(), model_factory()
    publish_models(location, first, second)
    assert not margrave.publish(second, location, name="m").changed
    assert not margrave.rollback(location, "m", to=second.version).changed
    assert margrave.rollback(location, "m").version == first.version


@pytest.mark.parametrize("later_count", [0, MAX_RETAINED_VERSIONS + 1])
def test_rolled_back_version_requires_force(tmp_path, model_factory, later_count):
    good, bad = model_factory(), model_factory()
    publish_models(tmp_path, good, bad)
    margrave.rollback(tmp_path, "m")
    publish_models(tmp_path, *(model_factory() for _ in range(later_count)))
    assert (bad.version in list_versions(tmp_path)) == (later_count == 0)
    with pytest.raises(RefusedError, match=f"{bad.version} was live before, and was rolled back"):
        publish_models(tmp_path, bad)
    assert margrave.publish(bad, tmp_path, name="m", force=True).live.how == "forced"
    publish_models(tmp_path, model_factory(), bad)


def test_model_retrained_on_same_data_is_refused_after_rollback(tmp_path):
    rows = np.random.default_rng(0).normal(size=(300, 2))
    publish_models(
        tmp_path, margrave.train(rows[:250], rows[:250, 0] > 0), margrave.train(rows, rows[:, 0] > 0)
    )
    margrave.rollback(tmp_path, "m")
    with pytest.raises(RefusedError, match="rolled back"):
        publish_models(tmp_path, margrave.train(rows, rows[:, 0] > 0))


def test_default_rollback_target_is_never_rolled_back_version(tmp_path, model_factory):
    first, second = model_factory(), model_factory()
    publish_models(tmp_path, first, second, first)
    assert margrave.rollback(tmp_path, "m").version == second.version
    with pytest.raises(InputError, match=r"no earlier version.*--to"):
        margrave.rollback(tmp_path, "m")


@pytest.mark.parametrize("write_count", [1, 2])
def test_repeating_interrupted_rollback_completes_it(tmp_path, model_factory, monkeypatch, write_count):
    first, good, bad = models = [model_factory() for _ in range(3)]
    publish_models(tmp_path, *models)
    write, counter = LocalStore.write, count(1)

    def write_until_interrupted(*arguments, **keywords):
        write(*arguments, **keywords)
        if next(counter) == write_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(LocalStore, "write", write_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        margrave.rollback(tmp_path, "m")
    assert margrave.rollback(tmp_path, "m").version == good.version
    assert read_live_model_bytes(tmp_path) == good.to_bytes()
    with pytest.raises(RefusedError, match="rolled back"):
        publish_models(tmp_path, bad)
    assert margrave.rollback(tmp_path, "m").version == first.version


@pytest.mark.parametrize("name", ["x.margrave", "x.margrave.margrave", "a\\b"])
def test_every_listed_name_has_its_own_history(location, model_factory, name):
    other, copied = model_factory(), model_factory()
    margrave.publish(other, location, name="x.margrave")
    open_store(location).write(f"{name}.margrave", copied.to_bytes())
    assert {entry.name: entry.version for entry in margrave.history(location)} == {
        "x": other.version,
        name: copied.version,
    }
    margrave.publish(model_factory(), location, name=name)
    assert margrave.rollback(location, name).version == copied.version
    assert [entry.version for entry in margrave.history(location, "x")] == [other.version]


def test_only_latest_versions_are_retained(tmp_path, model_factory):
    versions = publish_models(tmp_path, *(model_factory() for _ in range(MAX_RETAINED_VERSIONS + 3)))
    assert list_versions(tmp_path) == versions[::-1][:MAX_RETAINED_VERSIONS]
    assert {path.stem for path in tmp_path.glob(".history/m/*.margrave")} == set(
        versions[-MAX_RETAINED_VERSIONS:]
    )
    with pytest.raises(InputError, match=versions[-1]):
        margrave.rollback(tmp_path, "m", to=versions[0])


def test_manually_copied_model_is_compared_and_retained(location, model_factory):
    first, copied = model_factory(row_count=100), model_factory(row_count=1000)
    publish_models(location, first)
    open_store(location).write("m.margrave", copied.to_bytes())
    assert [(entry.how, entry.live) for entry in margrave.history(location)] == [
        ("copied", True),
        ("published", False),
    ]
    with pytest.raises(RefusedError):
        publish_models(location, model_factory(row_count=100))
    publish_models(location, model_factory())
    margrave.rollback(location, "m")
    assert read_live_model_bytes(location) == copied.to_bytes()


def test_plain_directory_is_valid_store_and_permissions_are_preserved(tmp_path, model_factory):
    old = model_factory()
    old.save(tmp_path / "m.margrave")
    (tmp_path / "m.margrave").chmod(0o640)
    tmp_path.chmod(0o770)
    assert list_versions(tmp_path) == [old.version]
    assert [path.name for path in tmp_path.iterdir()] == ["m.margrave"]
    publish_models(tmp_path, model_factory())
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*.margrave")] == [0o640] * 3
    assert stat.S_IMODE((tmp_path / ".history/m").stat().st_mode) == 0o770
    margrave.rollback(tmp_path, "m")
    assert read_live_model_bytes(tmp_path) == old.to_bytes()


@pytest.mark.parametrize("corrupt_file", [lambda path: path.unlink(), lambda path: path.write_bytes(b"cut")])
def test_lost_live_file_keeps_checks_and_is_restorable(tmp_path, model_factory, corrupt_file):
    good = model_factory()
    publish_models(tmp_path, good)
    corrupt_file(tmp_path / "m.margrave")
    with pytest.raises(RefusedError):
        publish_models(tmp_path, model_factory(row_count=10))
    margrave.rollback(tmp_path, "m")
    assert read_live_model_bytes(tmp_path) == good.to_bytes()


def test_corrupt_file_never_becomes_live(tmp_path, model_factory):
    first, second = model_factory(), model_factory()
    publish_models(tmp_path, first, second)
    history_path = tmp_path / f".history/m/{first.version}.margrave"
    history_path.write_bytes(first.to_bytes()[:-1])
    with pytest.raises(ModelFileError):
        margrave.rollback(tmp_path, "m")
    with pytest.raises(ModelFileError):
        margrave.publish(history_path, tmp_path, name="m", force=True)
    assert read_live_model_bytes(tmp_path) == second.to_bytes()


@pytest.mark.parametrize("name", ["", ".m", "../m", "a/b", "a\\b", "a\nb"])
def test_invalid_model_name_is_rejected(tmp_path, model_factory, name):
    with pytest.raises(InputError, match="Invalid model name"):
        margrave.publish(model_factory(), tmp_path, name=name)


def test_names_with_special_characters_round_trip(location, model_factory):
    names = ["50% #1", "a+b [x]", "é.v2"]
    for name in names:
        margrave.publish(model_factory(), location, name=name)
    assert [entry.name for entry in margrave.history(location)] == names


def test_publish_rollback_and_history_commands(location, model_factory, tmp_path, capsys):
    def run_cli(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    path, models = (
        tmp_path / "churn.margrave",
        [model_factory(), model_factory(), model_factory(row_count=10)],
    )
    for model, expected in zip(models, (0, 0, 4), strict=True):
        model.save(path)
        exit_code, stdout, stderr = run_cli("publish", path, location)
        assert exit_code == expected
        assert model.version in (stderr if exit_code else stdout)
    assert json.loads(run_cli("rollback", location, "churn", "--json")[1])["version"] == models[0].version
    _, live_line, older_line = run_cli("history", location)[1].splitlines()
    assert live_line.split()[:3] == ["churn", models[0].version, "live"]
    assert "rolled back" in older_line
    exit_code, _, stderr = run_cli("rollback", location, "chrun")
    assert exit_code == 2
    assert "It has 'churn'" in stderr
