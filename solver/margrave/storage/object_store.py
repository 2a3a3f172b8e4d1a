"""Access to S3, GCS and Azure URLs through obstore, which reads credentials from the environment."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain, product
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from margrave.errors import InputError
from margrave.extras import require_extra
from margrave.table_formats import METADATA_DIRECTORIES, reject_table_metadata

# Accept a single slash, because `Path` collapses "//".
_URL_PATTERN = re.compile(r"(s3|gs|az):/+(.*)", re.DOTALL)
# An OS error, such as a refused connection, appears only in obstore's debug details.
_OS_ERROR_PATTERN = re.compile(r'message: "(.+)"')


class UnreachableError(InputError):
    """A directory or bucket is unavailable or denies access."""


def parse_object_url(location: object) -> str | None:
    """Normalize `location` to scheme://bucket/key, or return None if it is not an object store URL."""
    text = location.as_posix() if isinstance(location, PurePath) else location
    match = _URL_PATTERN.fullmatch(text) if isinstance(text, str) else None
    return f"{match[1]}://{match[2].rstrip('/')}" if match else None


def create_client(url: str, max_retries: int = 7, **timeouts: timedelta) -> Any:
    """Create an obstore client for the keys under `url`."""
    with require_extra("cloud", url):
        from obstore.store import from_url
    # allow_http applies only to an http:// endpoint
    client_options: Any = {"allow_http": True, **timeouts}
    retry_config: Any = {"max_retries": max_retries, "retry_timeout": timedelta(seconds=30)}
    with translate_client_errors(url):
        return from_url(url, client_options=client_options, retry_config=retry_config)


@contextmanager
def translate_client_errors(url: str) -> Iterator[None]:
    """Convert obstore's exceptions to `UnreachableError`."""
    from obstore.exceptions import BaseError

    try:
        yield
    except InputError:
        raise
    except (BaseError, OSError, ValueError) as error:
        summary, _, details = str(error).partition("Debug source")
        cause = ": ".join([" ".join(summary.split())[:500], *_OS_ERROR_PATTERN.findall(details)[:1]])
        raise UnreachableError(
            f"Cannot reach {url}: {cause}. Check the URL, the endpoint and the credentials."
        ) from error


@contextmanager
def download_if_remote(location: Any) -> Iterator[Any]:
    """Yield a temporary copy of an object, or of all objects under a prefix. Yield other input unchanged."""
    url = parse_object_url(location)
    if url is None:
        yield location
        return
    scheme, _, bucket_and_key = url.partition("://")
    bucket, _, key = bucket_and_key.partition("/")
    client = create_client(
        f"{scheme}://{bucket}", timeout=timedelta(days=1), read_timeout=timedelta(seconds=30)
    )
    with tempfile.TemporaryDirectory(prefix="margrave-") as temporary_directory:
        local_path = Path(temporary_directory, PurePath(bucket_and_key).name)
        with translate_client_errors(url):
            for object_key, destination in _list_downloads(client, f"{scheme}://{bucket}", key, local_path):
                destination.parent.mkdir(parents=True, exist_ok=True)
                with destination.open("wb") as file:
                    file.writelines(client.get(object_key).stream())
        if not local_path.exists():
            raise InputError(f"There is no object at {url}. Check the URL.")
        yield local_path


def _list_downloads(client: Any, bucket_url: str, key: str, local_path: Path) -> list[tuple[str, Path]]:
    """Return (key, local path) pairs for the object at `key` or, if there is none, the objects under it.

    A single object requires no list permission.
    """
    with suppress(FileNotFoundError):
        # some tools mark a directory with an empty object
        if key and client.head(key)["size"]:
            return [(key, local_path)]
    object_keys = [entry["path"] for entry in client.list(key).collect() if entry["size"]]
    if object_keys:
        reject_table_metadata(
            f"{bucket_url}/{object_key}"
            for object_key in chain(object_keys, _list_ancestor_metadata(client, key))
        )
    return [(object_key, local_path / PurePath(object_key).relative_to(key)) for object_key in object_keys]


def _list_ancestor_metadata(client: Any, key: str) -> Iterator[str]:
    """Yield the keys in the table metadata directories of each ancestor of `key` that the client may list."""
    from obstore.exceptions import BaseError

    for ancestor, name in product(PurePosixPath(key).parents, METADATA_DIRECTORIES):
        try:
            yield from (
                entry["path"] for entry in client.list_with_delimiter(str(ancestor / name))["objects"]
            )
        except BaseError as error:  # obstore reports a denied listing as a GenericError.
            if "403 Forbidden" not in str(error):
                raise
