"""The model file format: safetensors, with a JSON header and a trailing SHA-256 checksum."""

import hashlib
import re
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from scipy.sparse import csr_array

from margrave.arrays import Array, Matrix
from margrave.encoding import Encoder
from margrave.errors import InputError
from margrave.kernels.formula import Kernel
from margrave.model.parts import Background, Distributions, Label, Multiclass, Scaler, Scaling, Summary, Task

FORMAT_VERSION = 3
_CHECKSUM_BYTES = 32
_HEADER_LENGTH_BYTES = 8
_SIGNATURE_PATTERN = re.compile(rb'\{"__metadata__":\{"margrave":"\{\\"format_version\\":(\d{1,9})')
_CHECKSUM_TENSOR_PATTERN = re.compile(
    rb'"sha256":\{"dtype":"U8","shape":\[32\],"data_offsets":\[(\d{1,20}),(\d{1,20})\]\}\}'
)
_DTYPES = {"F64": "<f8", "I32": "<i4", "I64": "<i8"}
# Written only if not None, so that a file without them keeps its bytes, and so its version, when saved again.
_OPTIONAL_SUMMARY_FIELDS = ("options", "validation", "split_reason", "class_rows")


class _Header(msgspec.Struct):
    format_version: int
    task: Task
    kernel: Kernel
    scaling: Scaling
    classes: tuple[Label, ...] | None
    multiclass: Multiclass
    target_name: str | None
    threshold: float | None
    summary: Summary
    encoder: Encoder
    positive: Label | None = None
    calibrated: bool = False


_HEADER_MODEL_FIELDS = [
    name for name in _Header.__struct_fields__ if name not in ("format_version", "scaling")
]


def _flatten_to_tensors(name: str, field_value: Any) -> dict[str, Array]:
    """Return the arrays in `field_value`, keyed by dotted names that start with `name`."""
    if isinstance(field_value, np.ndarray):
        return {name: np.ascontiguousarray(field_value)}
    members = {}
    if isinstance(field_value, csr_array):
        indices, indptr = field_value.indices.astype(np.int32), field_value.indptr.astype(np.int64)
        members = {"data": field_value.data, "indices": indices, "indptr": indptr}
    elif isinstance(field_value, Scaler | Background | Distributions):
        members = field_value._asdict()
    return {
        key: tensor
        for member, value in members.items()
        for key, tensor in _flatten_to_tensors(f"{name}.{member}", value).items()
    }


def _omit_unset_fields(summary: Summary) -> Summary:
    omitted_names = [name for name in _OPTIONAL_SUMMARY_FIELDS if getattr(summary, name) is None]
    return msgspec.structs.replace(summary, **dict.fromkeys(omitted_names, msgspec.UNSET))


def serialize_model(model_fields: dict[str, Any]) -> bytes:
    """Return the file content for a Model's fields, given by name."""
    header_fields = {name: model_fields[name] for name in _HEADER_MODEL_FIELDS}
    header_fields["summary"] = _omit_unset_fields(header_fields["summary"])
    header = _Header(FORMAT_VERSION, scaling=model_fields["scaler"].method, **header_fields)
    # A placeholder for the checksum. safetensors stores the narrowest dtype last, so it ends the file.
    tensors = {"sha256": np.zeros(_CHECKSUM_BYTES, np.uint8)}
    for name, field_value in model_fields.items():
        tensors |= _flatten_to_tensors(name, field_value)
    metadata = {"margrave": msgspec.json.encode(header).decode()}
    body = safetensors.numpy.save(tensors, metadata)[:-_CHECKSUM_BYTES]
    return body + hashlib.sha256(body).digest()


def compute_version(content: bytes) -> str:
    """Return the first 12 hex digits of the SHA-256 digest of `content`."""
    return hashlib.sha256(content).hexdigest()[:12]


def _get_header_end(content: bytes) -> int:
    return _HEADER_LENGTH_BYTES + int.from_bytes(content[:_HEADER_LENGTH_BYTES], "little")


def _is_truncated(content: bytes) -> bool:
    """Return whether `content` is shorter than its header declares.

    The length prefix or the checksum tensor's offsets may themselves be corrupt, so they must be plausible.
    """
    if checksum_entry := _CHECKSUM_TENSOR_PATTERN.search(content):
        start, end = map(int, checksum_entry.groups())
        return end - start == _CHECKSUM_BYTES and len(content) < -(-checksum_entry.end() // 8) * 8 + end
    return len(content) < _get_header_end(content)


def find_file_error(content: bytes) -> str | None:
    """Return why `content` is not an intact model file of a supported format version, or None if it is."""
    signature = _SIGNATURE_PATTERN.match(content, _HEADER_LENGTH_BYTES)
    is_checksum_valid = (
        hashlib.sha256(memoryview(content)[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]
    )
    if signature and int(signature[1]) > FORMAT_VERSION:
        version_message = (
            f"has the newer format version {int(signature[1])}, "
            f"and this Margrave reads up to {FORMAT_VERSION}"
        )
        return (
            f"{version_message}; upgrade Margrave"
            if is_checksum_valid
            else f"is damaged (its checksum does not match), or {version_message}"
        )
    if signature and is_checksum_valid:
        return None
    if not content:
        return "is empty (truncated to 0 bytes); copy or train it again"
    if signature and _is_truncated(content):
        return "is truncated; copy or train it again"
    if signature or _CHECKSUM_TENSOR_PATTERN.search(content):
        return "is damaged: its checksum does not match; copy or train it again"
    return "is not a Margrave model, or is truncated within its header"


def has_current_format(content: bytes) -> bool:
    signature = _SIGNATURE_PATTERN.match(content, _HEADER_LENGTH_BYTES)
    return signature is not None and int(signature[1]) == FORMAT_VERSION


class _TensorReader:
    """Reads a model file's tensors, and checks that each has the dtype that the format specifies."""

    def __init__(self, content: bytes) -> None:
        self._tensors: dict[str, Any] = dict(safetensors.deserialize(content))

    def has_field(self, name: str) -> bool:
        return any(f"{key}.".startswith(f"{name}.") for key in self._tensors)

    def read_array(self, name: str, dtype: str = "F64") -> Array:
        if (tensor := self._tensors.get(name)) is None:
            raise InputError(f"it has no array {name}")
        if tensor["dtype"] != dtype:
            raise InputError(f"its array {name} has dtype {tensor['dtype']}, not {dtype}")
        return np.frombuffer(tensor["data"], _DTYPES[dtype]).reshape(tensor["shape"])

    def read_matrix(self, name: str, column_count: int) -> Matrix:
        return self.read_array(name) if name in self._tensors else self.read_csr(name, column_count)

    def read_csr(self, name: str, column_count: int) -> csr_array:
        data = self.read_array(f"{name}.data")
        indices, indptr = self.read_array(f"{name}.indices", "I32"), self.read_array(f"{name}.indptr", "I64")
        # SciPy would drop entries beyond indptr[-1]. Model validates the rest of the structure.
        if indptr[0] != 0 or not data.shape == indices.shape == (indptr[-1],):
            raise InputError(f"its array {name} is not a well-formed CSR matrix")
        return csr_array((data, indices, indptr), shape=(len(indptr) - 1, column_count))


def _check_encoder(encoder: Encoder) -> None:
    """Check that `encoder` encodes its own example row, since its tables refer to one another by index."""
    names = [feature.name for feature in encoder.named]
    if len(set(names)) < len(names):
        raise InputError("the encoder has duplicate feature names")
    if encoder.encode([encoder.get_example()]).matrix.shape != (1, encoder.width):
        raise InputError(f"the encoder's features are inconsistent with its width of {encoder.width}")


def deserialize_model(content: bytes) -> dict[str, Any]:
    """Return a Model's fields by name. Raise InputError if they are malformed or inconsistent.

    `content` must have passed `find_file_error`.
    """
    try:
        tensors = _TensorReader(content)
        safetensors_header = msgspec.json.decode(content[_HEADER_LENGTH_BYTES : _get_header_end(content)])
        header = msgspec.json.decode(safetensors_header["__metadata__"]["margrave"], type=_Header)
        scaler = Scaler(
            header.scaling, tensors.read_array("scaler.offset"), tensors.read_array("scaler.scale")
        )
        column_count = header.encoder.width
        if not 0 < column_count == scaler.scale.size:
            raise InputError(
                f"the encoder has {column_count} columns, and the scaler has {scaler.scale.size}"
            )
        _check_encoder(header.encoder)
        vectors = tensors.read_matrix("support_vectors", column_count)
        model_fields = {name: getattr(header, name) for name in _HEADER_MODEL_FIELDS} | {
            "scaler": scaler,
            "support_vectors": vectors,
            "alphas": tensors.read_csr("alphas", vectors.shape[0]),
            "biases": tensors.read_array("biases"),
            "platt": tensors.read_array("platt") if tensors.has_field("platt") else None,
        }
        if tensors.has_field("background"):
            rows = tensors.read_matrix("background.rows", column_count)
            model_fields["background"] = Background(rows, tensors.read_array("background.weights"))
        if tensors.has_field("distributions"):
            arrays = [
                tensors.read_array(f"distributions.{name}")
                for name in Distributions._fields
                if name not in Distributions._field_defaults or tensors.has_field(f"distributions.{name}")
            ]
            model_fields["distributions"] = Distributions(*arrays)
    except (
        ValueError,
        LookupError,
        TypeError,
        ArithmeticError,
        RecursionError,
        safetensors.SafetensorError,
    ) as error:
        raise InputError(str(error)) from error
    return model_fields
