"""`margrave history`."""

from rich.table import Table

from margrave.cli.options import JsonFlag
from margrave.cli.publish import StoreAddress
from margrave.cli.terminal import print_json, print_results, to_escaped_text


def history(store: StoreAddress, name: str | None = None, /, *, as_json: JsonFlag = False) -> None:
    """List the versions that a store retains, newest first.

    Parameters
    ----------
    name
        The model to list; by default, all models.
    """
    from margrave.publishing import publisher

    versions = publisher.history(store, name)
    if as_json:
        print_json({"versions": versions})
        return
    table = Table("Model", "Version", "State", "Activated (UTC)", "Action", "Stats", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for entry in versions:
        state = "live" if entry.live else "rolled back" if entry.rolled_back else ""
        values = entry.name, entry.version, state, f"{entry.time:%Y-%m-%d %H:%M:%S}", entry.how
        table.add_row(*map(to_escaped_text, (*values, entry.stats.format_summary())))
    print_results([table if versions else to_escaped_text(f"{store} contains no models.")])
