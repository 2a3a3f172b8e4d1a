"""Delta Lake, Iceberg and Hudi tables are rejected by name, in a directory and in a bucket."""

import numpy as np
import polars as pl
import pytest

import margrave
from margrave.errors import InputError
from margrave.storage.object_store import create_client, parse_object_url

METADATA_FILES = [
    ("Delta Lake", "_delta_log/00000000000000000000.json"),
    ("Iceberg", "metadata/00001-9c12d441-03fe-4693-9a96-a0705ddf69c1.metadata.json"),
    ("Iceberg", "metadata/v2.gz.metadata.json"),
    ("Hudi", ".hoodie/hoodie.properties"),
]


def write_table(location, directory, metadata_file):
    x = np.linspace(-1, 1, 40)
    pl.DataFrame({"x": x, "target": x > 0}).write_parquet(source := directory / "source.parquet")
    if parse_object_url(location):
        store = create_client(location)
    else:
        store = pytest.importorskip("obstore.store").LocalStore(location, mkdir=True)
    store.put("events/data/year=2024/part-0.parquet", source.read_bytes())
    store.put(f"events/{metadata_file}", b"{}")


@pytest.mark.parametrize(("table_format", "metadata_file"), METADATA_FILES)
def test_table_directories_are_rejected(location, tmp_path, table_format, metadata_file):
    write_table(location, tmp_path, metadata_file)
    message = f"{location}/events is a table in {table_format} format"
    for subdirectory in "", "/events", "/events/data/year=2024":
        with pytest.raises(InputError, match=message):
            margrave.train(location + subdirectory, vectors=2)
    with pytest.raises(InputError, match=message):
        margrave.train(f"{location}/events")
    assert margrave.train(f"{location}/events/data/year=2024/part-0.parquet").summary.rows == 40


def test_unrelated_metadata_directory_is_accepted(location, tmp_path):
    write_table(location, tmp_path, "metadata/columns.metadata.json")
    assert margrave.train(f"{location}/events/data", vectors=2).summary.rows == 40
