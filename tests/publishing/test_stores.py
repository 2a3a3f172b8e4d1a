import sys
from pathlib import Path

import pytest

from deploy.processes import find_free_port, run_process
from margrave import InputError
from margrave.publishing.stores import ConflictError, open_store
from margrave.storage.object_store import UnreachableError, download_if_remote


def test_only_top_level_model_files_are_listed(location):
    store = open_store(location)
    for key in ("a.margrave", "é b.v2.margrave", ".hidden.margrave", "a.csv", ".history/a/1.margrave"):
        store.write(key, b"one")
    before = store.list_models()
    assert sorted(before) == ["a", "é b.v2"]
    store.write("a.margrave", b"two")
    assert [name for name, revision in store.list_models().items() if revision != before[name]] == ["a"]
    store.delete("a.margrave")
    assert store.read("a.margrave") is None
    assert store.read("é b.v2.margrave").content == b"one"


def test_compare_and_swap_rejects_stale_version(location):
    store = open_store(location)
    store.compare_and_swap("a.margrave", None, b"one")
    snapshot = store.read("a.margrave")
    store.compare_and_swap("a.margrave", snapshot, b"two")
    for stale in (None, snapshot):
        with pytest.raises(ConflictError):
            store.compare_and_swap("a.margrave", stale, b"three")
    assert store.read("a.margrave").content == b"two"


def test_local_copy_downloads_object_or_prefix(bucket):
    store = open_store(bucket)
    for key in ("rows.csv", "parts/0.parquet", "parts/day=1/0.parquet", "parts-old/0.parquet"):
        store.write(key, key.encode())
    with download_if_remote(Path(f"{bucket}/rows.csv")) as local_path:
        assert (local_path.name, local_path.read_bytes()) == ("rows.csv", b"rows.csv")
    assert not local_path.exists()
    with download_if_remote(f"{bucket}/parts/") as local_path:
        assert sorted(path.read_text() for path in local_path.rglob("*.parquet")) == [
            "parts/0.parquet",
            "parts/day=1/0.parquet",
        ]
    with (
        pytest.raises(InputError, match="There is no object at s3://"),
        download_if_remote(f"{bucket}/absent.csv"),
    ):
        pass


def test_unreachable_bucket_error_names_bucket_and_cause(bucket, monkeypatch):
    with pytest.raises(UnreachableError, match=r"s3://absent.*NoSuchBucket"):
        open_store("s3://absent").list_models()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy")
    with pytest.raises(UnreachableError, match="403") as error_info:
        open_store(bucket).read("a.margrave")
    assert "another-dummy" not in str(error_info.value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    with pytest.raises(UnreachableError, match=f"{bucket}.*refused"):
        open_store(bucket).list_models()


def test_missing_dependency_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(InputError, match=r"pip install .*\[cloud\]"):
        open_store("gs://models")


def test_stores_module_imports_no_heavy_dependencies():
    script = "import sys, margrave.publishing.stores; print(*sys.modules)"
    assert not {"numpy", "obstore", "polars"} & set(
        run_process([sys.executable, "-c", script]).stdout.split()
    )
