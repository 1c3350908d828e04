"""The third-party imports and caches that the processes of `forked.py` inherit."""

import gc
import importlib

MODULES = [
    *("pytest", "snakemake.report", "snakemake.executors.local", "smart_open", "jinja2", "forked"),
    *("pydantic.type_adapter", "filelock", "platformdirs", "safetensors", "torch._dynamo"),
    *("matplotlib.backends.backend_pdf", "matplotlib.backends.backend_agg", "scipy.special"),
    *("scipy.ndimage", "tensorboard.compat.proto.event_pb2", "tensorboard.summary"),
]

gc.disable()
for name in MODULES:
    importlib.import_module(name)
importlib.import_module("PIL.Image").init()
importlib.import_module("snakemake.cli").get_argument_parser()  # scans for plugins
gc.freeze()
gc.enable()
