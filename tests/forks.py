"""One fork server for all the engines and benchmarks of a test run.

Each would otherwise start its own, and importing torch takes longer than most tests. The marker `own_forks`
is for tests of the server itself, or of the tree of processes.
"""

import functools
import os
import sys
from multiprocessing import forkserver, spawn
from pathlib import Path

ADDRESS = "TESTS_FORK_SERVER"
PID = "TESTS_FORK_SERVER_PID"
SITE = Path(__file__).parent / "site"  # a process with this on its path calls `install`


def start():
    """The server ends with this process. Engines find it in their environment, and get this one's path."""
    from unittest import mock

    from nebulasd.runtime.fleet.forks import start_forkserver

    install()
    sys.path.insert(0, str(SITE))
    if ADDRESS not in os.environ:
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            start_forkserver()
        os.environ[ADDRESS] = forkserver._forkserver._forkserver_address
        os.environ[PID] = str(forkserver._forkserver._forkserver_pid)


@functools.cache
def install():
    _use_the_shared_server()
    _pass_the_environment()


def _use_the_shared_server():
    server = forkserver._forkserver
    start_own = server.ensure_running

    def ensure_running():
        if ADDRESS not in os.environ:
            start_own()
        elif server._forkserver_address is None:
            server._forkserver_address = os.environ[ADDRESS]
            server._forkserver_pid = int(os.environ[PID])
            server._forkserver_alive_fd = os.open(os.devnull, os.O_WRONLY)

    server.ensure_running = forkserver.ensure_running = ensure_running


def _pass_the_environment():
    """A child gets the environment of the process that asked for it, and not the server's."""
    describe, prepare = spawn.get_preparation_data, spawn.prepare

    def prepare_with_environment(data):
        os.environ.clear()
        os.environ.update(data["environment"])
        prepare(data)

    spawn.get_preparation_data = lambda name: describe(name) | dict(environment=dict(os.environ))
    spawn.prepare = prepare_with_environment
