"""`margrave rollback`."""

from typing import Annotated

from cyclopts import Parameter

from margrave.cli.options import JsonFlag
from margrave.cli.publish import StoreAddress, print_publish_result


def rollback(
    store: StoreAddress,
    name: str,
    /,
    *,
    to: Annotated[str | None, Parameter(metavar="VERSION")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make an earlier version live again.

    Parameters
    ----------
    name
        The model's name in the store.
    to
        A version from `margrave history`, or a prefix. By default, the one that the live model replaced.
    """
    from margrave.publishing import publisher

    print_publish_result(publisher.rollback(store, name, to=to), as_json)
