"""Starting the fork servers of a local run, each with the imports that its pending jobs need.

OpenMP and OpenBLAS read their thread counts when they are loaded, so each thread count has its own
server. So do the jobs without torch, which would otherwise wait for its import.
"""

import atexit
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from weatherproof.pipeline.job import Job
from weatherproof.pipeline.snakemake.fork_client import DIRECTORY_VARIABLE, get_socket_path
from weatherproof.pipeline.snakemake.fork_server import ServerSpecification
from weatherproof.pipeline.stages import STAGES

# Snakemake sets these for each job. A server declines a job whose environment differs from its own.
THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "GOTO_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"),
)
TEMPORARY_DIRECTORY_VARIABLES = ("TMPDIR", "TMP", "TEMPDIR", "TEMP")


def start_fork_servers(jobs: Iterable[tuple[Job[Any], int]], directory: Path) -> None:
    """Start servers for these (job, thread count) pairs, with their sockets in `directory`.

    Call it once the environment that jobs inherit is final. It returns without waiting for imports.
    """
    groups: dict[tuple[int, bool], list[Job[Any]]] = defaultdict(list)
    for job, thread_count in jobs:
        groups[thread_count, STAGES[job.stage].uses_torch].append(job)
    directory.mkdir(mode=0o700)
    os.environ[DIRECTORY_VARIABLE] = str(directory)
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # fewer page faults per job
    for (thread_count, needs_torch), group in groups.items():
        scripts = sorted({f"{STAGES[job.stage].script}.py" for job in group})
        scripts += [] if needs_torch else ["publish.py", "publish_file.py"]
        modules = sorted({module for job in group for module in list_lazy_imports(job)})
        with suppress(OSError):  # on a file system without sockets, each job starts an interpreter
            server = start_server(directory, scripts, modules, needs_torch, thread_count)
            atexit.register(stop_server, server)


def list_lazy_imports(job: Job[Any]) -> Iterator[str]:
    """Yield the modules that `job` imports only while it runs, but none of the user's."""
    components = job.code.components
    modules = (target.partition(":")[0] for target in components.values())
    yield from (module for module in modules if module.startswith("weatherproof."))
    if "classifiers/timm" in components:
        yield "timm"
    if STAGES[job.stage].uses_torch:
        yield "torch._dynamo"  # which `torch.manual_seed` and the first optimiser import


def get_job_environment(thread_count: int) -> dict[str, str]:
    """Return the environment that Snakemake gives a local job with default resources."""
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(thread_count))
    return environment | dict.fromkeys(TEMPORARY_DIRECTORY_VARIABLES, tempfile.gettempdir())


def start_server(
    directory: Path, scripts: list[str], modules: list[str], needs_torch: bool, thread_count: int
) -> subprocess.Popen[bytes]:
    """Listen before the server starts, so that early clients queue while it imports."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in scripts]
        for script, listener in zip(scripts, listeners, strict=True):
            listener.bind(get_socket_path(str(directory), script, thread_count))
            listener.listen(socket.SOMAXCONN)
        descriptors = [listener.fileno() for listener in listeners]
        parent_descriptor, _ = os.pipe()  # the write end stays open until this process ends
        stack.callback(os.close, parent_descriptor)
        specification = ServerSpecification(
            scripts, modules, needs_torch, descriptors, parent_descriptor
        )
        module = "weatherproof.pipeline.snakemake.fork_server"
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, json.dumps(specification)],
            env=get_job_environment(thread_count),
            pass_fds=[*descriptors, parent_descriptor],
        )


def stop_server(server: subprocess.Popen[bytes]) -> None:
    """Jobs that are running are not affected."""
    server.kill()
    server.wait()
