"""A job in a fork server behaves as a job in a new interpreter does."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import psutil
import pytest

from support import ROOT, Study, create_tiny_config, wait_until
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake import preloading
from weatherproof.pipeline.snakemake.fork_client import DIRECTORY_VARIABLE
from weatherproof.pipeline.snakemake.launch import FORK_CLIENT, RUNNER
from weatherproof.pipeline.stages import Invocation

# The invocation's `confirm` holds the statements that a test has the job execute.
SCRIPT = """
import os, signal, sys, time
import numpy.random

def main(invocation):
    exec(invocation.confirm)
"""
IS_FORKED = "'fork_server' in ' '.join(sys.orig_argv)"
SLEEP = "print(os.getpid(), flush=True); time.sleep(60)"


class Server:
    def __init__(self, directory, monkeypatch):
        self.directory, self.script = directory, str(directory / "script.py")
        Path(self.script).write_text(SCRIPT)
        monkeypatch.setenv(DIRECTORY_VARIABLE, ".")
        monkeypatch.delenv("PYTEST_CURRENT_TEST")
        self.environment = preloading.get_job_environment(2)
        with chdir(directory):
            modules = ["weatherproof.methods.base"]  # which imports torch
            self.process = preloading.start_server(Path(), [self.script], modules, False, 2)

    def start_job(self, statements, **variables):
        invocation = Invocation(
            config=create_tiny_config(), cores=1, memory_mb=None, confirm=statements, conditions=[]
        )
        (self.directory / "invocation.json").write_text(invocation.model_dump_json())
        command = [FORK_CLIENT, RUNNER, self.script, "invocation.json", "log.txt"]
        return subprocess.Popen(
            [sys.executable, "-P", "-m", *command],
            cwd=self.directory,
            env=self.environment | variables,
            text=True,
            **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
        )

    def evaluate(self, expression, **variables):
        output, errors = self.start_job(f"print({expression})", **variables).communicate()
        assert not errors
        return output.strip()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        server = Server(tmp_path_factory.mktemp("server"), monkeypatch)
    yield server
    preloading.stop_server(server.process)


def test_job_uses_the_streams_of_its_client(server):
    client = server.start_job(f"print(input(), {IS_FORKED}); sys.stderr.write('error')")
    assert client.communicate("line\n") == ("line True\n", "error")
    assert client.returncode == 0


@pytest.mark.parametrize(
    ("statements", "exit_code"),
    [("sys.exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), signal.SIGKILL)", 137)],
)
def test_client_exits_with_the_code_of_its_job(statements, exit_code, server):
    client = server.start_job(statements)
    client.communicate()
    assert client.returncode == exit_code


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_signal_to_the_client_ends_the_job(signal_number, exit_code, server):
    client = server.start_job(SLEEP)
    job_pid = int(client.stdout.readline())
    client.send_signal(signal_number)
    client.communicate(timeout=20)
    assert client.returncode == exit_code
    wait_until(lambda: not psutil.pid_exists(job_pid), 20)


def test_exit_runs_handlers_and_flushes_open_files(server):
    statements = "import atexit; sys.file = open('out', 'w'); atexit.register(sys.file.write, 'x')"
    server.start_job(statements).communicate()
    assert (server.directory / "out").read_text() == "x"


def test_jobs_share_no_state(server):
    server.evaluate("setattr(sys, 'leaked', 1)")
    assert server.evaluate("hasattr(sys, 'leaked')") == "False"
    assert server.evaluate("numpy.random.rand()") != server.evaluate("numpy.random.rand()")


def test_server_without_torch_never_loads_it(server):
    assert server.evaluate(f"{IS_FORKED}, 'torch' in sys.modules") == "True False"


def test_job_with_another_environment_runs_in_a_new_interpreter(server):
    assert server.evaluate(f"{IS_FORKED}, os.environ['MKL_CBWR']", MKL_CBWR="AVX") == "False AVX"


def test_edited_library_or_killed_server_gives_a_new_interpreter(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "src", tmp_path / "src")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "src"))
    server = Server(tmp_path, monkeypatch)
    assert server.evaluate(IS_FORKED) == "True"
    with (tmp_path / "src/weatherproof/errors.py").open("a") as source:
        source.write("EDITED = 1\n")
    assert server.evaluate("sys.modules['weatherproof.errors'].EDITED") == "1"
    preloading.stop_server(server.process)
    assert server.evaluate(IS_FORKED) == "False"


def test_only_built_in_modules_are_preloaded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (job,) = Plan(create_tiny_config(methods=["slow:Slow"])).list_stage_jobs("runs")
    assert set(preloading.list_lazy_imports(job)) == {"weatherproof.models.cnn", "torch._dynamo"}


def test_snakemake_job_is_forked_and_gives_identical_weights(tmp_path):
    study = Study(tmp_path, methods=["probe:Probe"], compute={"threads": 2})
    study.is_forked = False
    (tmp_path / "probe.py").write_text(
        "import sys, torch, weatherproof\n"
        "class Probe(weatherproof.Method):\n"
        "    def counterpart(self, batch):\n"
        f"        print('forked:', {IS_FORKED})\n"
        "        return batch.images + torch.randn_like(batch.images)\n"
    )
    output = study.run("--cores", "2", "--until", "train_classifier")
    assert "forked: True" in output
    assert "leaked" not in output  # Triton's report at the interpreter's teardown
    (weights,) = study.results.glob("runs/*/weights.safetensors")
    forked_weights = weights.read_bytes()
    thread_count = json.loads(weights.with_name("record.json").read_text())["hardware"]["threads"]
    assert thread_count == min(2, len(os.sched_getaffinity(0)))
    weights.unlink()
    subprocess.run(
        [sys.executable, "-P", "-m", RUNNER, "train_classifier.py", weights.parent, os.devnull],
        cwd=tmp_path,
        env=study.environment | dict.fromkeys(preloading.THREAD_VARIABLES, str(thread_count)),
        check=True,
    )
    assert weights.read_bytes() == forked_weights
