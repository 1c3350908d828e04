"""An address covers all code that can change a result, and nothing of the Python version."""

import ast
import os
import subprocess
import sys
from functools import cache

import pytest

from support import copy_project
from weatherproof.pipeline.store import definitions
from weatherproof.pipeline.store.fingerprint import compute_fingerprints
from weatherproof.runtime import syntax

SOURCE = r"""
import os
from . import a as b
def f(x: int, /, *, y=False) -> str:
    print(f"{x:{y}}", g(x))
    z: int = 0
    match x:
        case False | None: return [i for i in x], ""
    return f"{x:{y}}" "" f"{x!r:>{y}}" f"{x=}" f"{x:}" f"{x:\N{DEGREE SIGN}>4}"
"""
# What release 0.2 computes for SOURCE under Python 3.11: format 2's hash, then format 1's.
STORED_HASHES = ["371f6f6d2129", "64a8525fa001"]
EDITS = {
    "PRIORS": ("schema/jobs.py", "PRIORS = (0, ", "PRIORS = (", {"priors", "searches"}),
    "ADAPTED_PIXELS": ("schema/jobs.py", "2**24", "2**20", {"predictions", "sites", "priors"}),
    "Stream": ("schema/jobs.py", "shuffle: bool = True", "shuffle: bool = False", {"priors"}),
    "PredictionSettings": ("schema/jobs.py", "if across else", "if 0 else", {"predictions"}),
    "DataSettings": ("schema/jobs.py", "self.size is not None", "self.size", {"runs"}),
    "methods/oracle": ("registry/built_in.py", "control=True", "control=False", {"runs"}),
}
# None of these can change a result but through a job's settings.
HARMLESS_EDITS = [
    ("schema/jobs.py", "    classifier: Spec\n", "    classifier: Spec\n    new: int = None\n"),
    ("pipeline/stages.py", "\nSTAGES = {", "\nUNUSED = 1\nSTAGES = {"),
    ("schema/settings.py", "checkpoint_minutes: Positive = 3", "checkpoint_minutes: Positive = 4"),
    ("registry/built_in.py", "    *VARIATIONS,", '    *VARIATIONS, Dataset(name="x", target="x"),'),
    ("runtime/files.py", "indent=1", "indent=2"),
]
PRINT_FINGERPRINTS = """
from weatherproof.pipeline.store.fingerprint import compute_fingerprints
from weatherproof.pipeline.stages import STAGES
oracle = [("methods/oracle", "weatherproof.methods.oracle:Oracle")]
stages = [name for name, stage in STAGES.items() if stage.role != "page"]
print({name: compute_fingerprints(name, oracle * (name == "runs")) for name in stages})
"""


def hash_tree(tree):
    return [syntax.hash_value(syntax.normalise_ast(tree, messages)) for messages in (False, True)]


@cache
def read_fingerprints(source_directory=None):
    environment = os.environ | ({"PYTHONPATH": str(source_directory)} if source_directory else {})
    command = [sys.executable, "-c", PRINT_FINGERPRINTS]
    return ast.literal_eval(subprocess.check_output(command, env=environment, text=True))


def find_changed_items(directory, edits):
    """Apply `edits` to a copy of the library. Return the stages that each changed item is in."""
    package = copy_project(directory) / "src/weatherproof"
    for name, old, new, *_ in edits:
        code = (package / name).read_text()
        assert old in code
        (package / name).write_text(code.replace(old, new))
    changed = {}
    for stage, states in read_fingerprints(package.parent).items():
        for item, _ in states.items() ^ read_fingerprints()[stage].items():
            changed.setdefault(item.partition(":")[2], set()).add(stage)
    return changed


def test_hashes_are_those_stored_under_python_311():
    assert hash_tree(ast.parse(SOURCE)) == STORED_HASHES


def test_other_versions_syntax_trees_hash_alike():
    tree = ast.parse(SOURCE)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):  # as in 3.15
            node._fields, node.is_lazy = (*node._fields, "is_lazy"), 0
        elif isinstance(node, ast.JoinedStr):  # as in 3.12.1
            node.values.append(ast.Constant(""))
    assert hash_tree(tree) == STORED_HASHES


def test_an_edit_to_an_unhashed_module_changes_the_stages_that_use_it(tmp_path):
    changed = find_changed_items(tmp_path, [*EDITS.values(), *HARMLESS_EDITS])
    assert changed.keys() == EDITS.keys()
    assert all(changed[name] >= stages for name, (*_, stages) in EDITS.items())
    assert changed["PRIORS"] == {"priors", "searches"}
    assert "runs" not in changed["ADAPTED_PIXELS"]


@pytest.mark.parametrize(
    "source",
    [
        "from weatherproof.schema.jobs import PRIORS as P\nP",
        "from weatherproof.schema import jobs\njobs.PRIORS.index(1)",
        "import weatherproof.schema.jobs as j\nj.PRIORS",
        "import weatherproof.schema.jobs\nweatherproof.schema.jobs.PRIORS",
    ],
)
def test_a_constant_is_found_through_any_form_of_import(source, tmp_path):
    (path := tmp_path / "module.py").write_text(source)
    references = filter(
        definitions.is_unhashed, syntax.list_references(path, [syntax.parse_file(path)])
    )
    assert "weatherproof.schema.jobs:PRIORS" in definitions.fingerprint_definitions(references)


def test_editing_an_adapter_or_a_command_retrains_nothing():
    modules = [*compute_fingerprints("runs"), *compute_fingerprints("probes")]
    assert "weatherproof.evaluation.reference" in modules
    prefixes = ("weatherproof.adaptation", "weatherproof.deployment")
    assert not [name for name in modules if name.startswith(prefixes)]
