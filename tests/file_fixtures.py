"""Fixtures for the tests that read files."""

import pytest


@pytest.fixture
def write_data_file(tmp_path):
    """A function that writes text or bytes to a file in `tmp_path` and returns its path."""

    def write_file(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduce the read block sizes so that a few kilobytes span many blocks."""
    monkeypatch.setattr("margrave.io.text_blocks.HEAD_BYTES", 301)
    monkeypatch.setattr("margrave.io.source._STREAMING_BLOCK_BYTES", 257)
    monkeypatch.setattr("margrave.io.source._DEFAULT_BLOCK_BYTES", 257)
