"""Imports what jobs need once, then forks a process for each. `fork_client` has the protocol.

python -m weatherproof.pipeline.snakemake.fork_server SPECIFICATION

SPECIFICATION is the JSON of a `ServerSpecification`. The server computes nothing, so no thread pool
or CUDA context exists when it forks, and it imports no module of the user's. It declines a job that
would not run as in a new interpreter: one with another environment or working directory, and any
once the library has been edited.
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from weatherproof.layout import PACKAGE, WORKFLOW
from weatherproof.pipeline.snakemake.fork_client import FORWARDED_SIGNALS, STARTED

SHELL_VARIABLES = ("_", "SHLVL", "PWD", "OLDPWD")  # set by the shell that starts each client
NVML_VARIABLE = "PYTORCH_NVML_BASED_CUDA_CHECK"


class ServerSpecification(NamedTuple):
    scripts: list[str]  # of workflow/scripts/, whose imports are preloaded
    modules: list[str]  # that those scripts import only while they run
    uses_torch: bool
    listener_descriptors: list[int]
    parent_descriptor: int  # a pipe that closes when the parent ends, however it ends


class ProcessState(NamedTuple):
    """The state that imports depend on. It must be equal in a server and its jobs."""

    environment: dict[str, str]
    directory: str
    change_times: dict[str, int]  # of the library's source files and the scripts

    @classmethod
    def capture(cls, environment: Mapping[str, str], directory: str) -> "ProcessState":
        variables = {
            name: value for name, value in environment.items() if name not in SHELL_VARIABLES
        }
        sources = [*PACKAGE.rglob("*.py"), *WORKFLOW.glob("scripts/*.py")]
        change_times = {str(path): path.stat().st_ctime_ns for path in sources}
        return cls(variables, directory, change_times)


class TorchBlocker:
    """Keeps torch out of a server, as the runner changes floating-point modes if it is loaded."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            raise ImportError("torch is not preloaded by this server")


def preload_imports(specification: ServerSpecification) -> None:
    """Import in the order that a job would. An import that fails is left for its job to report."""
    from weatherproof.pipeline import runner

    if not specification.uses_torch:
        sys.meta_path.insert(0, blocker := TorchBlocker())
    sets_nvml = NVML_VARIABLE not in os.environ
    os.environ.setdefault(NVML_VARIABLE, "1")  # or torch.cuda.is_available() initialises CUDA
    for script in specification.scripts:
        with suppress(Exception):
            runner.preload_script(script)
    for module in specification.modules:
        with suppress(Exception):
            importlib.import_module(module)
    if sets_nvml:
        del os.environ[NVML_VARIABLE]
    if not specification.uses_torch:
        sys.meta_path.remove(blocker)


def accept_connections(specification: ServerSpecification) -> socket.socket:
    """Fork for each connection, and return it in the child. The server exits with its parent."""
    listeners = [
        socket.socket(fileno=descriptor) for descriptor in specification.listener_descriptors
    ]
    sources: list[Any] = [specification.parent_descriptor, *listeners]
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    while True:
        readable, _, _ = select.select(sources, [], [])
        if specification.parent_descriptor in readable:
            os._exit(0)
        connection, _ = readable[0].accept()
        if fork_process() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.close(specification.parent_descriptor)
            for listener in listeners:
                listener.close()
            return connection
        connection.close()


def fork_process() -> int:
    # Python warns of any second thread. OpenBLAS's are idle, and it restarts them after a fork.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def start_job(connection: socket.socket, server_state: ProcessState) -> list[str]:
    """Fork the requested job and return the runner's arguments in it. This process monitors it."""
    try:
        _, streams, _, _ = socket.recv_fds(connection, 1, 3)
        with connection.makefile("rb") as reader:
            request = json.loads(reader.readline())
        job_state = ProcessState.capture(request["environment"], request["directory"])
        if job_state != server_state or is_cuda_unusable():
            os._exit(0)
        connection.sendall(STARTED)
    except (OSError, ValueError):  # the client has ended
        os._exit(0)
    for target, descriptor in enumerate(streams):
        os.dup2(descriptor, target)
        os.close(descriptor)
    if job_pid := fork_process():
        monitor_job(connection, job_pid)
        os._exit(0)
    connection.close()
    return list(request["arguments"])


def is_cuda_unusable() -> bool:
    """Whether an import initialised CUDA before the fork, despite NVML_VARIABLE."""
    return "torch" in sys.modules and sys.modules["torch"].cuda._is_in_bad_fork()


def monitor_job(connection: socket.socket, job_pid: int) -> None:
    """Forward the client's signals to the job, and the job's exit code to the client."""

    def forward_signals() -> None:
        with suppress(OSError):
            while message := connection.recv(1):
                os.kill(job_pid, message[0])
        with suppress(ProcessLookupError):
            os.kill(job_pid, signal.SIGKILL)

    threading.Thread(target=forward_signals, daemon=True).start()
    # WNOWAIT leaves a zombie, so that job_pid cannot be reused while signals are forwarded to it.
    status = os.waitid(os.P_PID, job_pid, os.WEXITED | os.WNOWAIT)
    assert status is not None
    exit_code = status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
    with suppress(OSError):
        connection.sendall(str(exit_code).encode())
    os.waitpid(job_pid, 0)


def reseed_generators() -> None:
    """Give unseeded global generators new entropy, as a new interpreter does."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def main(specification_json: str) -> None:
    # A signal to the process group is for the jobs: their monitors must outlive them.
    inherited_mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)
    specification = ServerSpecification(*json.loads(specification_json))
    server_state = ProcessState.capture(os.environ, os.getcwd())
    gc.disable()
    preload_imports(specification)
    gc.freeze()  # a collection in a job would copy every page that holds an object
    sys.stdout.flush()
    arguments = start_job(accept_connections(specification), server_state)

    from weatherproof.pipeline import runner

    gc.enable()
    importlib.invalidate_caches()
    reseed_generators()
    sys.argv = [runner.__file__, *arguments]
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, inherited_mask)
        runner.main(*arguments)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main(*sys.argv[1:])
