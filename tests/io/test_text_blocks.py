"""Character encodings of text files: detection, the `encoding` option and decoding errors."""

import pytest

import margrave
from margrave.cli import main
from margrave.errors import InputError
from margrave.io.options import ReadOptions
from margrave.io.source import open_data
from margrave.io.text_blocks import HEAD_BYTES

LEGACY_CITIES = {"cp1251": "Москва", "shift_jis": "東京", "cp1250": "Łódź", "utf-16-le": "Zürich"}


def format_cities(*cities):
    return "x,city\n" + "".join(f"{index},{city}\n" for index, city in enumerate(cities))


def read_cities(path, encoding=None):
    with open_data(path, ReadOptions(encoding=encoding)) as source:
        return source.read_all().get_column("city").to_list()


@pytest.mark.parametrize("city", ["Zürich", "España", "µg", "€12", "café"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encoding_is_detected_from_one_character(write_data_file, city, encoding):
    path = write_data_file(format_cities("Paris", city).rstrip().encode(encoding))
    assert read_cities(path) == ["Paris", city]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_mark_selects_encoding(write_data_file, encoding):
    assert read_cities(write_data_file(("\ufeff" + format_cities("東京")).encode(encoding))) == ["東京"]


@pytest.mark.parametrize("offset", [HEAD_BYTES - 1, HEAD_BYTES, 3 * 2**20])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_first_non_ascii_byte_may_be_at_any_offset(write_data_file, offset, encoding):
    row_count, padding = divmod(offset - len("x,city\n1,"), len("1,Paris\n"))
    text = "x,city\n" + "1,Paris\n" * row_count + "1," + "a" * padding + "é\n"
    assert text.index("é") == offset
    assert read_cities(write_data_file(text.encode(encoding)))[-1] == "a" * padding + "é"


@pytest.mark.parametrize("first_name", ["GIF89a", "%PDF-", "é<meta charset=windows-1252>", "é~{<:~}\x1b$B"])
def test_utf8_is_not_mistaken_for_another_format(write_data_file, first_name):
    assert read_cities(write_data_file(f"{first_name},city\n1,Île\n2,Ã©\n".encode())) == ["Île", "Ã©"]


@pytest.mark.parametrize(("encoding", "city"), LEGACY_CITIES.items())
def test_encoding_option_overrides_detection(write_data_file, encoding, city):
    path = write_data_file(format_cities("Paris", city).encode(encoding))
    assert read_cities(path, encoding) == ["Paris", city]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (format_cities("Zürich").encode("cp1252"), "utf-8"),
        (format_cities("Zürich").encode(), "utf-16"),
        (format_cities("Zürich").encode("utf-16")[:-1], None),
        (format_cities("Paris").encode("utf-16-le"), None),
        (format_cities("コーヒー").encode("shift_jis"), None),
        (format_cities(*["Zürich"] * 30_000).encode() + b"1,\xfc\n", None),
        (bytes(range(256)), None),
    ],
    ids=["wrong option", "no BOM", "truncated", "utf-16-le", "shift_jis", "mixed", "binary"],
)
def test_undecodable_file_error_names_the_option(write_data_file, content, encoding):
    with pytest.raises(InputError, match="--encoding"):
        read_cities(write_data_file(content), encoding)


@pytest.mark.parametrize("encoding", ["utf-9", "", "hex", 8])
def test_unknown_encoding_is_rejected(encoding):
    with pytest.raises(InputError, match="not a known character encoding"):
        ReadOptions(encoding=encoding)


def test_command_and_api_accept_encoding(write_data_file, tmp_path):
    path = write_data_file(format_cities(*["Москва"] * 10, *["Казань"] * 10).encode("cp1251"))
    output = str(tmp_path / "cities.margrave")
    options = ["--target", "city", "--numeric", "x", "--encoding", "cp1251", "-o", output]
    assert main(["train", str(path), *options]) == 0
    assert margrave.load(output).classes == ("Казань", "Москва")
    assert margrave.train(path, target="city", numeric="x", encoding="cp1251").classes == ("Казань", "Москва")


@pytest.mark.parametrize("method", ["predict", "decision", "probabilities", "score", "explain"])
def test_scoring_methods_accept_encoding(write_data_file, method):
    table = {"город": ["Москва", "Казань"] * 10, "target": ["a", "b"] * 10}
    call = getattr(margrave.train(table, probability=True), method)
    path = write_data_file("\n".join(["город", "Казань", "Москва"]).encode("cp1251"))
    assert repr(call(path, encoding="cp1251")) == repr(call([{"город": "Казань"}, {"город": "Москва"}]))
