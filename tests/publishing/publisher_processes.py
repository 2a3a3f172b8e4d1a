"""Run publishers in forked processes, which avoids importing Margrave again in each.

`publisher_processes.py kill LOCATION OLD NEW` kills one publisher at each write step, each in a separate
store, and prints the step count.
`publisher_processes.py race LOCATION MODEL...` publishes all models concurrently and prints the exit codes.
"""

import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import filelock  # noqa: F401

from margrave import RefusedError, publish
from margrave.publishing.stores import open_store

FORK_CONTEXT = multiprocessing.get_context("fork")
DISK_OPERATIONS = (os.fsync, os.replace)


def publish_until_killed(kill_step, location, old_path, new_path):
    step_counter = itertools.count()

    def on_profile_event(frame, event, function):
        has_written = event == "return" and frame.f_code.co_qualname.endswith((".write", ".swap"))
        if (has_written or (event == "c_call" and function in DISK_OPERATIONS)) and next(
            step_counter
        ) == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    open_store(location).write("m.margrave", Path(old_path).read_bytes())
    sys.setprofile(on_profile_event)
    publish(new_path, location, name="m")


def kill_at_each_step(location, old_path, new_path):
    for step in itertools.count():
        publisher = FORK_CONTEXT.Process(
            target=publish_until_killed, args=(step, f"{location}/{step}", old_path, new_path)
        )
        publisher.start()
        publisher.join()
        if publisher.exitcode != -signal.SIGKILL:
            print(step)
            sys.exit(publisher.exitcode)


def publish_concurrently(location, *models):
    barrier = FORK_CONTEXT.Barrier(len(models))

    def run_publisher(model):
        barrier.wait()
        try:
            publish(model, location, name="m")
        except RefusedError:
            sys.exit(4)

    publishers = [FORK_CONTEXT.Process(target=run_publisher, args=[model]) for model in models]
    for publisher in publishers:
        publisher.start()
    for publisher in publishers:
        publisher.join()
        print(publisher.exitcode)


if __name__ == "__main__":
    {"kill": kill_at_each_step, "race": publish_concurrently}[sys.argv[1]](*sys.argv[2:])
