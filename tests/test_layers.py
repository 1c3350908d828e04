"""Imports run one way. Function-level imports and those for type checking count too."""

import ast
import subprocess
import sys

from weatherproof.layout import PACKAGE

# Each may import only those before it. docs/architecture.md describes them.
LIBRARY = [
    *("errors", "formatting", "layout", "schema", "registry", "runtime", "data", "models"),
    *("adaptation", "variation", "methods", "training", "evaluation", "probes", "deployment"),
    "config",
]
PIPELINE = [
    *("stages", "integrity", "job", "inputs", "migrations", "store", "plan", "log_relay"),
    *("runner", "debugging", "snakemake"),
]
LAYERS = [*LIBRARY, *(f"pipeline.{name}" for name in PIPELINE), "analysis", "report", "cli"]


def get_layer(name):
    """Return the layer of a dotted name within the package, or None if it has none."""
    return next((layer for layer in LAYERS if f"{name}.".startswith(f"{layer}.")), None)


def list_imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"line {node.lineno}: use an absolute import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_forbidden_imports(module, source):
    """List the names that `module` imports from a higher layer, or from Snakemake."""
    layer, forbidden = get_layer(module), []
    assert layer, f"add the package of {module} to LAYERS"
    allowed_layers = LAYERS[: LAYERS.index(layer) + 1]
    for name in list_imported_names(source):
        package, _, inner_name = name.partition(".")
        is_public = inner_name == "__version__" or (layer, name) == ("cli", "weatherproof")
        if package == "weatherproof" and not is_public:
            forbidden += [name] * (get_layer(inner_name) not in allowed_layers)
        elif package.startswith("snakemake") and layer != "pipeline.snakemake":
            forbidden.append(name)
    return forbidden


def test_no_module_imports_a_higher_layer():
    violations = {}
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        if module in ("__init__", "pipeline.__init__"):
            continue
        if names := list_forbidden_imports(module, path.read_bytes()):
            violations[module] = names
    assert violations == {}


def test_every_form_of_import_is_checked():
    source = """
import weatherproof.pipeline.job, snakemake
from weatherproof import __version__, config, errors
def train():
    from weatherproof.pipeline import stages
    from weatherproof.data.split import Split
"""
    assert list_forbidden_imports("training.loop", source) == [
        "weatherproof.pipeline.job",
        "snakemake",
        "weatherproof.config",
        "weatherproof.pipeline.stages",
    ]


def test_public_interface_loads_without_the_pipeline():
    code = "import sys\nfrom weatherproof import *\nprint(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "weatherproof.methods.base" in modules
    assert not [name for name in modules if name.startswith(("weatherproof.pipeline", "snakemake"))]
