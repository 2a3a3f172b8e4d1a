import hashlib
import json
import os

import numpy as np
import pytest
from safetensors import safe_open
from scipy.sparse import csr_array

import margrave
from fit_helpers import fit_unscaled, make_column, make_noisy_problem
from margrave import InputError, ModelFileError


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "small.margrave"
    fit_unscaled(make_column(100000.001, 100000.003), [0, 1], gamma=1e5).model.save(path)
    return path


@pytest.mark.parametrize("task", ["classify", "regress", "novelty"])
@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_round_trip_is_bit_exact(tmp_path, task, to_matrix, kernel):
    rows, targets = make_noisy_problem(0, 80, 30, task, density=0.3)
    rows[:, 0] = rows[:, 0] / 1000 + 1e5
    model = margrave.train(to_matrix(rows), targets, task=task, kernel=kernel, probability=task == "classify")
    model.save(tmp_path / "model")
    loaded = margrave.load(tmp_path / "model")
    assert (loaded.decision(rows) == model.decision(rows)).all()
    assert task != "classify" or (loaded.probabilities(rows) == model.probabilities(rows)).all()
    assert loaded.summary == model.summary
    assert (
        loaded.version == model.version == hashlib.sha256((tmp_path / "model").read_bytes()).hexdigest()[:12]
    )


def test_model_file_is_valid_safetensors(model_path):
    with safe_open(model_path, "numpy") as file:
        assert json.loads(file.metadata()["margrave"])["kernel"]["gamma"] == 1e5
        assert file.get_tensor("support_vectors").tolist() == [[100000.001], [100000.003]]


def test_bit_flip_is_detected_at_every_offset(model_path):
    content = model_path.read_bytes()
    for offset in range(len(content)):
        corrupted_content = bytearray(content)
        corrupted_content[offset] ^= 1 << offset % 8
        (path := model_path.with_name(str(offset))).write_bytes(corrupted_content)
        with pytest.raises(ModelFileError, match="is damaged"):
            margrave.load(path)


def test_truncation_is_detected(model_path):
    content = model_path.read_bytes()
    for length in range(0, len(content), 3):
        (path := model_path.with_name(str(length))).write_bytes(content[:length])
        with pytest.raises(ModelFileError, match="truncated"):
            margrave.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'version\\":3', b'version\\":4', "newer format version 4.*upgrade"),
        (b'width\\":1', b'width\\":9', "the encoder has 9 columns, and the scaler has 1"),
    ],
)
def test_unsupported_file_with_valid_checksum_is_rejected(model_path, old, new, message):
    body = model_path.read_bytes()[:-32].replace(old, new)
    model_path.write_bytes(body + hashlib.sha256(body).digest())
    with pytest.raises(ModelFileError, match=message):
        margrave.load(model_path)


def test_non_model_and_missing_files_are_rejected(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n" * 20)
    with pytest.raises(ModelFileError, match="not a Margrave model"):
        margrave.load(tmp_path / "table.csv")
    with pytest.raises(ModelFileError, match="No such file"):
        margrave.load(tmp_path / "absent")


def test_failed_save_preserves_existing_file(model_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    original_content = model_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        fit_unscaled(make_column(0, 1), [0, 1]).model.save(model_path)
    assert [path.read_bytes() for path in model_path.parent.iterdir()] == [original_content]


def test_save_preserves_mode_and_symlink(model_path):
    model_path.chmod(0o600)
    (link := model_path.with_name("link")).symlink_to(model_path)
    model = fit_unscaled(make_column(0, 1), [0, 1]).model
    model.save(link)
    assert (margrave.load(model_path).version, model_path.stat().st_mode & 0o777) == (model.version, 0o600)
