"""Model files with a valid checksum and invalid contents."""

import hashlib
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from scipy.sparse import csr_array

import margrave
from fit_helpers import make_noisy_problem
from margrave import InputError, Model, ModelFileError
from margrave.model import get_decision_rule


def unpack_model(model):
    content = model.to_bytes()
    safetensors_header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(safetensors_header["__metadata__"]["margrave"]), safetensors.numpy.load(content)


def append_checksum(body):
    return body + hashlib.sha256(body).digest()


def pack_model(header, tensors):
    metadata = {"margrave": json.dumps(header, separators=(",", ":"))}
    return append_checksum(safetensors.numpy.save(tensors, metadata)[:-32])


@pytest.fixture(scope="module")
def models():
    rows, signal = make_noisy_problem(0, 60, 4, "regress", density=0.6)
    table = pd.DataFrame(rows, columns=list("abcd")).assign(kind=list("xyz") * 20, flag=signal > 1)
    return [
        margrave.train(csr_array(rows), np.arange(60) % 3, probability=True),
        margrave.train(table, signal > 0, threshold=0.4, positive=True, kernel="laplacian"),
        margrave.train(rows, signal, task="regress", kernel="linear"),
        margrave.load(Path(__file__).with_name("format_2") / "table.margrave"),
    ]


def make_element_setter(index, value):
    def set_element(array):
        array = array.copy()
        array.flat[index] = value
        return array

    return set_element


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        *(
            (f"{matrix}.{part}", make_element_setter(index, value), "well-formed CSR")
            for matrix in ("alphas", "support_vectors")
            for part, index, value in [
                ("indptr", 1, 10**9),
                ("indptr", 1, -1),
                ("indptr", -1, 0),
                ("indptr", 0, 1),
                ("indices", 0, -1),
                ("indices", 0, 10**6),
            ]
        ),
        *(
            (name, transform, message)
            for name in (
                "alphas.data",
                "support_vectors.data",
                "biases",
                "platt",
                "scaler.offset",
                "scaler.scale",
            )
            for transform, message in [
                (make_element_setter(0, np.nan), "NaN"),
                (make_element_setter(-1, np.inf), "overflow"),
                (lambda array: array.astype(np.float32), "dtype F32"),
                (lambda array: array[1:], "inconsistent|the scaler has|well-formed"),
            ]
        ),
        ("alphas.indices", lambda array: array.astype(float), "dtype F64"),
    ],
)
def test_invalid_array_error_states_cause(models, name, transform, message):
    header, tensors = unpack_model(models[0])
    Model.from_bytes(pack_model(header, tensors))
    with pytest.raises(ModelFileError, match=message):
        Model.from_bytes(pack_model(header, tensors | {name: transform(tensors[name])}))


def test_directly_constructed_model_is_validated(models):
    alphas = models[0].alphas.copy()
    alphas.indices[0] = 10**6
    with pytest.raises(InputError, match="well-formed CSR"):
        replace(models[0], alphas=alphas)
    with pytest.raises(InputError, match="array shapes are invalid"):
        replace(models[0], classes=tuple(range(100_000)))


EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**70,
    0.5,
    -1e308,
    1e308,
    5e-324,
    "",
    "x",
    "poly",
    "date",
    "text",
    [],
    {},
    [1, 1],
    {"9": 1},
]


def iterate_json_entries(node):
    """Yield (container, key) for every entry of the JSON tree `node`, without descending into "summary"."""
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        if key != "summary":
            yield from iterate_json_entries(node[key])


def mutate_model_file(model, rng):
    header, tensors = unpack_model(model)
    name = rng.choice(sorted(tensors.keys() - {"sha256"}))
    array = tensors[name]
    match rng.randrange(6):
        case 0 | 1:
            node, key = rng.choice(list(iterate_json_entries(header)))
            node[key] = rng.choice(EDGE_CASE_VALUES)
        case 2 if array.size:
            values = [-1, 0, 7, 2**31 - 1] + [1e308, -1e300, 5e-324, 0.5] * (array.dtype.kind == "f")
            tensors[name] = make_element_setter(rng.randrange(array.size), rng.choice(values))(array)
        case 3:
            tensors[name] = np.array(
                rng.choice([array[:0], array[None], array[::-1], array.ravel(), array.sum()])
            )
        case 4:
            del tensors[name]
        case _:
            body = bytearray(model.to_bytes()[:-32])
            body[rng.randrange(len(body))] = rng.randrange(256)
            return append_checksum(bytes(body))
    return pack_model(header, tensors)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_file_is_rejected_or_usable(models, iteration_count=600):
    rng, rejected_count = random.Random(0), 0
    for _ in range(iteration_count):
        try:
            model = Model.from_bytes(mutate_model_file(rng.choice(models), rng))
        except ModelFileError:
            rejected_count += 1
            continue
        try:
            for row_count in 1, 70:
                assert (
                    len(
                        model.score(
                            [model.encoder.get_example()] * row_count, get_decision_rule(model).outputs
                        ).arrays[0]
                    )
                    == row_count
                )
        except InputError as error:
            assert "overflows" in str(error)
    assert iteration_count / 2 < rejected_count < iteration_count
