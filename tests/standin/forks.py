"""One fork server for all the engines and benchmarks of a test run.

Each would otherwise start its own, and importing torch takes longer than most tests.
"""

import os

ADDRESS = "STANDIN_FORK_SERVER"
PID = "STANDIN_FORK_SERVER_PID"


def start():
    """The server ends with this process. Descendants of this process find it in their environment."""
    from multiprocessing import forkserver

    if ADDRESS not in os.environ:
        forkserver.set_forkserver_preload(["nebulasd.runtime.execution"])
        forkserver.ensure_running()
        os.environ[ADDRESS] = forkserver._forkserver._forkserver_address
        os.environ[PID] = str(forkserver._forkserver._forkserver_pid)


def patch_forkserver(forkserver):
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


def patch_spawn(spawn):
    """A child gets the environment of the process that asked for it, and not the server's."""
    describe, prepare = spawn.get_preparation_data, spawn.prepare

    def prepare_with_environment(data):
        os.environ.clear()
        os.environ.update(data["environment"])
        prepare(data)

    spawn.get_preparation_data = lambda name: describe(name) | dict(environment=dict(os.environ))
    spawn.prepare = prepare_with_environment
