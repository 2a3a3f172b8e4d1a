"""The task runner protocol."""

from collections.abc import Callable, Sequence
from typing import Protocol

from margrave.errors import InputError
from margrave.parallel.limits import ResourceLimits


class ClusterError(InputError):
    """The cluster is unreachable or unusable, independently of the submitted task."""


class Runner(Protocol):
    @property
    def slot_count(self) -> int:
        """The maximum number of concurrent tasks."""

    def run[Shared, Item, Result](
        self,
        function: Callable[[Shared, Item, ResourceLimits], Result],
        shared: Shared,
        items: Sequence[Item],
        limits: ResourceLimits,
        on_result: Callable[[Item, Result], None],
        task_bytes: int = 0,
    ) -> None:
        """Call `function(shared, item, limits)` for all `items`, starting them in order until the deadline.

        Calls to `on_result(item, result)` are serialized. `task_bytes` estimates one task's working memory,
        excluding its kernel cache.
        """
