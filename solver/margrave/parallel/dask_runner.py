"""A Runner that executes tasks on dask.distributed."""

import asyncio
import logging
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any

from distributed import (
    Client,
    Future,
    KilledWorker,
    Scheduler,
    SchedulerPlugin,
    Security,
    Worker,
    WorkerPlugin,
    get_worker,
    rpc,
)

from margrave.formatting import format_value
from margrave.jit.compiler import read_clock
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.runner import ClusterError
from margrave.parallel.thread_pool import get_thread_pool

CONNECT_TIMEOUT_SECONDS = 4
# Applies to the first worker, and to a replacement after all workers have disconnected.
WORKER_TIMEOUT_SECONDS = 20
_POLL_INTERVAL_SECONDS = 0.5
_MAX_ATTEMPTS = 3


class SharedDataPlugin(WorkerPlugin):
    """Stores the tasks' shared data on every worker, including workers that join later.

    `Client.scatter` is unsuitable: Dask's memory manager drops replicas that no pending task depends on.
    """

    def __init__(self, shared: Any) -> None:
        self.shared = shared

    def setup(self, worker: Worker) -> None:
        self.cancel_event = Event()

    def teardown(self, worker: Worker) -> None:
        # Dask cannot interrupt a running task, so the solver polls this event.
        self.cancel_event.set()


class CleanupPlugin(SchedulerPlugin):
    """Unregisters the SharedDataPlugin of a client that disconnected without doing so."""

    def __init__(self, client: str, name: str) -> None:
        self.client, self.name = client, name

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self.client:
            scheduler.remove_plugin(self.name)
            scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, self.name)


def _run_on_worker[Result](
    function: Callable[..., Result], plugin_name: str, memory: int, timeout: float, item: Any
) -> Result:
    plugin: Any = get_worker().plugins[plugin_name]
    return function(
        plugin.shared,
        item,
        ResourceLimits(1, memory, read_clock() + timeout, cancel_event=plugin.cancel_event),
    )


class DaskRunner:
    """Runs one task per worker thread. A worker's threads split the memory budget equally."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._shared: Any = None
        self._plugin_name = ""  # empty if no data is shared

    @property
    def slot_count(self) -> int:
        return sum(self._client.nthreads().values())

    def wait_for_worker(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            address = self._client.scheduler.address
            raise ClusterError(
                f"The Dask scheduler has had no workers for {WORKER_TIMEOUT_SECONDS} s. "
                f"Start some: dask worker {address}"
            ) from None

    def check_versions(self) -> None:
        """Raise ClusterError unless the scheduler and all workers have this version of margrave."""
        expected_version = version("margrave")
        try:
            versions = {self._client.run_on_scheduler(version, "margrave")}
            versions |= set(self._client.run(version, "margrave").values())
        except PackageNotFoundError:
            versions = {"none"}
        if mismatched_versions := sorted(versions - {expected_version}):
            raise ClusterError(
                f"This is margrave {expected_version}, and a process of the cluster has {mismatched_versions[0]}. "
                "Install the same version for the scheduler and every worker."
            )

    def _broadcast_shared_data(self, shared: Any) -> None:
        if self._plugin_name and self._shared is shared:
            return
        self.release()
        self._shared, self._plugin_name = shared, f"margrave-{uuid.uuid4().hex}"
        self._client.register_plugin(CleanupPlugin(self._client.id, self._plugin_name))
        self._client.register_plugin(SharedDataPlugin(shared), self._plugin_name)

    def release(self) -> None:
        """Free the shared data on the workers, and cancel the tasks that use it."""
        plugin_name, self._plugin_name, self._shared = self._plugin_name, "", None
        if plugin_name and self._client.status == "running":
            for unregister in self._client.unregister_worker_plugin, self._client.unregister_scheduler_plugin:
                # a worker died, or the plugin was never registered
                with suppress(OSError, ValueError):
                    unregister(plugin_name)

    def run[Shared, Item, Result](
        self,
        function: Callable[[Shared, Item, ResourceLimits], Result],
        shared: Shared,
        items: Sequence[Item],
        limits: ResourceLimits,
        on_result: Callable[[Item, Result], None],
        task_bytes: int = 0,
    ) -> None:
        pending_items = dict(enumerate(items))
        for _ in range(_MAX_ATTEMPTS):
            try:
                return self._run_pending_items(function, shared, pending_items, limits, on_result)
            except CancelledError, OSError:
                self._check_scheduler()
                self.release()
            except KilledWorker:
                break
        raise ClusterError(
            "Dask workers were killed repeatedly. Increase their memory limit, or lower --memory."
        )

    def _run_pending_items(
        self,
        function: Any,
        shared: Any,
        pending_items: dict[int, Any],
        limits: ResourceLimits,
        on_result: Callable[..., None],
    ) -> None:
        """Run `pending_items` until the deadline, removing each completed item so that a retry skips it."""
        self.wait_for_worker()
        self._broadcast_shared_data(shared)
        key_prefix = f"{function.__name__}-{uuid.uuid4().hex}"
        memory = limits.memory // max(self._client.nthreads().values(), default=1)
        task = partial(_run_on_worker, function, self._plugin_name, memory, limits.deadline - read_clock())
        finished_futures: SimpleQueue[Future] = SimpleQueue()
        running_futures: dict[Future, int] = {}
        try:
            for index, item in pending_items.items():
                # Bind the item with partial, so that Dask does not traverse it for keys and nested tasks.
                call = partial(task, item=item)
                future = self._client.submit(call, key=f"{key_prefix}{index:x}", priority=-index)
                running_futures[future] = index
                future.add_done_callback(finished_futures.put)
            while running_futures and (remaining_seconds := limits.deadline - read_clock()) > 0:
                self._check_scheduler()
                try:
                    future = finished_futures.get(timeout=min(remaining_seconds, _POLL_INTERVAL_SECONDS))
                except Empty:
                    if math.isinf(remaining_seconds) and self._client.status == "running":
                        self.wait_for_worker()
                    continue
                result = future.result()
                on_result(pending_items.pop(running_futures.pop(future)), result)
        finally:
            if running_futures and self._client.status == "running":
                with suppress(OSError):
                    self._client.cancel(list(running_futures))

    def _check_scheduler(self) -> None:
        if self._client.status != "running":
            raise ClusterError("Lost the connection to the Dask scheduler. Restart it, and try again.")


async def _fetch_server_type(address: str) -> str:
    """Return the type of the Dask server at `address`. A Client would hang on an open non-Dask port."""
    async with rpc(address, connection_args=Security().get_connection_args("client")) as server:
        return (await asyncio.wait_for(server.identity(), CONNECT_TIMEOUT_SECONDS))["type"]


def _connect_client(address: str) -> Client:
    try:
        # Use another thread, because a notebook's main thread already runs an event loop.
        server_type = get_thread_pool().submit(asyncio.run, _fetch_server_type(address)).result()
        if server_type == "Scheduler":
            return Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        cause = f"the server is a {server_type}"
    except Exception as error:  # Decoding a non-Dask server's response can raise any exception.
        cause = str(error) or f"connection timeout after {CONNECT_TIMEOUT_SECONDS} s"
    raise ClusterError(
        f"Cannot reach a Dask scheduler at {format_value(address)}: {cause}. "
        "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
    )


def _close_client(client: Client) -> None:
    """Close `client`, suppressing the redundant traceback that it logs if closed while reconnecting."""
    logger = logging.getLogger("distributed.client")
    was_disabled = logger.disabled
    logger.disabled = was_disabled or client.status != "running"
    try:
        client.close()
    finally:
        logger.disabled = was_disabled


@contextmanager
def open_dask_runner(scheduler: Any) -> Iterator[DaskRunner]:
    """Yield a DaskRunner for `scheduler`: an address, or a Client, which is left open."""
    if not isinstance(scheduler, Client) and not (isinstance(scheduler, str) and scheduler.strip()):
        raise ClusterError(f"scheduler must be an address or a Dask Client, not {format_value(scheduler)}")
    with ExitStack() as exit_stack:
        client: Any = scheduler
        if isinstance(scheduler, str):
            client = _connect_client(scheduler.strip())
            exit_stack.callback(_close_client, client)
        if client.status != "running":
            raise ClusterError(
                "The Dask Client is not connected. Give an open one, or the scheduler's address."
            )
        runner = DaskRunner(client)
        exit_stack.callback(runner.release)
        try:
            runner.wait_for_worker()
            runner.check_versions()
        except OSError as error:
            raise ClusterError(
                f"The Dask cluster does not respond: {error}. Check it, and try again."
            ) from None
        yield runner
