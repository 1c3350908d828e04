"""Runs `python -m snakemake` in a fork of a process that has imported Snakemake and torch.

Those imports are most of a tiny study's time. weatherproof is not among them: each fork imports it
from its own PYTHONPATH, so this module must not import it either.
"""

import atexit
import json
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from multiprocessing.reduction import recv_handle, send_handle
from types import SimpleNamespace

import psutil

SERVER_MODULE = "weatherproof.pipeline.snakemake.fork_server"
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preloaded"])


@cache
def get_default_import_paths():
    command = [sys.executable, "-I", "-c", "import json, sys; print(json.dumps(sys.path))"]
    return json.loads(subprocess.check_output(command))


def run_module(module, arguments, environment):
    """Do as `python -m module` does, except for the interpreter's teardown."""
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.argv[1:] = arguments
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as at a terminal
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        threading._shutdown()
        atexit._run_exitfuncs()


def reserve_job_server(other_connections):
    """Fork a process that becomes a fork server when it is sent one's arguments."""
    connection, server_connection = CONTEXT.Pipe()
    if server_pid := os.fork():
        server_connection.close()
        return connection, server_pid
    for unused in (connection, *other_connections):
        unused.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        options, descriptor_count, environment = server_connection.recv()
    except EOFError:
        os._exit(0)
    *listeners, parent = (recv_handle(server_connection) for _ in range(descriptor_count))
    return run_module(SERVER_MODULE, [json.dumps([*options, listeners, parent])], environment)


def replace_job_servers():
    """Make the study's two single-threaded fork servers inherit this process's imports."""
    servers = {}  # the pid for each connection
    for _ in range(2):
        servers.update([reserve_job_server(servers)])
    from weatherproof.pipeline.snakemake import preloading

    def start_server(command, env, pass_fds):
        if env["OMP_NUM_THREADS"] != "1":
            return subprocess.Popen(command, env=env, pass_fds=pass_fds)
        connection, server_pid = servers.popitem()
        connection.send((json.loads(command[-1])[:-2], len(pass_fds), env))
        for descriptor in pass_fds:
            send_handle(connection, descriptor, server_pid)
        return psutil.Process(server_pid)

    preloading.subprocess = SimpleNamespace(Popen=start_server)


def run_snakemake(arguments, directory, environment, import_paths, connection):
    """Give this fork the state of a new interpreter in a new session, and run Snakemake."""
    os.setsid()
    sys.stdin.close()
    for target in range(3):
        os.dup2(descriptor := recv_handle(connection), target)
        os.set_inheritable(target, True)
        if descriptor != target:
            os.close(descriptor)
    connection.close()
    sys.stdin, sys.stdout, sys.stderr = (
        open(descriptor, mode, buffering=1, closefd=False)  # noqa: SIM115
        for descriptor, mode in enumerate("rww")
    )
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = [*filter(None, environment["PYTHONPATH"].split(":")), *import_paths]
    assert "weatherproof" not in sys.modules
    replace_job_servers()
    sys.path.insert(0, os.getcwd())
    run_module("snakemake", arguments, environment)


class ForkedSnakemake:
    """Has the interface of a `subprocess.Popen` in text mode, whose stderr goes to `stdout`."""

    def __init__(self, arguments, directory, environment, stdin=subprocess.DEVNULL):
        connection, child_connection = CONTEXT.Pipe()
        state = (arguments, directory, environment, get_default_import_paths(), child_connection)
        self._process = CONTEXT.Process(target=run_snakemake, args=state)
        self._process.start()
        self.pid = self._process.pid
        reader, writer = os.pipe()
        with connection, child_connection, open(os.devnull) as null:
            for stream in (null.fileno() if stdin == subprocess.DEVNULL else stdin, writer, writer):
                send_handle(connection, stream, self.pid)
        os.close(writer)
        self.stdout = os.fdopen(reader)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("snakemake", timeout)
        return self.returncode

    def communicate(self, timeout=None):
        output = ThreadPoolExecutor(1).submit(self.stdout.read).result(timeout)
        self.stdout.close()
        self.wait(timeout)
        return output, None

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
