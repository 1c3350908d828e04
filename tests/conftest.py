import gc
import os

import pytest
import torch
from hypothesis import settings

from weatherproof.runtime import pooling
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.winograd import pooled

gc.set_threshold(50_000)  # collections take a fifth of the time of imports and of torch.compile

os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each job would compile the library anew
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# The slowest first, so that both workers end on short files and finish together.
SLOW_FILES = ["training", "store", "gpu", "fitted", "pretrained", "internals", "installed"]
SLOW_FILES += ["reruns", "sequences", "variation", "release", "report", "interruption", "upgrade"]
SLOW_FILES += ["machine", "deployment", "timm_families", "sites", "targets"]


def pytest_collection_modifyitems(items):
    ranks = {f"test_{name}": rank for rank, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # outlasts it
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def restore_subnormals():
    """A job flushes them to zero, and hypothesis refuses to run then."""
    yield
    torch.set_flush_denormal(False)


@pytest.fixture
def avx2_engine(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    return Engine(compiled=True)


@pytest.fixture
def eager_kernels(monkeypatch):
    """Compiling the pooled convolution's kernels would take 20 seconds."""
    for module in (pooling, pooled):
        monkeypatch.setattr(module, "_compile_function", lambda function: function)
