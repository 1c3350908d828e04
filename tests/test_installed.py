"""End to end: install, init, custom data and classes, then use the trained models."""

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import weatherproof
from examples.own_loop import fine_tune
from support import (
    Study,
    copy_project,
    create_dataset_files,
    create_zip,
    edit_temporarily,
    write_files,
)
from weatherproof import cli
from weatherproof.config.loading import merge_configs

CLASSES = ("007", "<b>stop & go_50%", "=café")
NETWORK, TINT = "examples.network:Perceptron", "examples.variation:Tint"
FILES = create_dataset_files(CLASSES, images_per_class=20)
FILES["test/007/copy.png"] = FILES["train/007/3.png"]
OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]


def run_command(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def install_package(directory, kind):
    """Install into a new environment that borrows only the dependencies. Return its `bin`."""
    source = copy_project(directory / "source")
    run_command(sys.executable, "-m", "venv", "--without-pip", directory / "env")
    (packages,) = directory.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
    pip = [directory / "env/bin/python", "-m", "pip"]
    if kind == "wheel":
        run_command(*pip, "wheel", *OFFLINE, source, "--wheel-dir", directory)
        (package,) = directory.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run_command(*git, *step)
        package = f"git+{source.as_uri()}"
    run_command(*pip, "install", "--ignore-installed", *OFFLINE, package)
    shutil.rmtree(source)
    run_command(directory / "env/bin/weatherproof", "init", directory / "my study")
    return directory / "env/bin"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("installed")
    study = Study(
        directory / "my study",
        install_package(directory, "wheel") / "python",
        study="it's mine; $(touch x) & 50%",
        dataset={"kind": "folder", "path": "signs.zip", "validation": 0.2, "size": 20},
        classifiers=[NETWORK, "cnn"],
        methods=["examples.method:Corners"],
        variations=[TINT],
        custom={TINT: {"iterations": 20, "reach": "1/5"}},
        evaluation={"adaptations": "batchnorm", "temperature": True, "holdout_corruptions": "haze"},
        batchnorm={"batch_size": 16, "prior": "auto", "curve": [16]},
    )
    write_files(study.directory, {"signs.zip": create_zip(FILES), **FILES})
    study.run()
    (study.custom_run,) = study.results.glob("runs/*Perceptron*")
    return study


def measure_cli_accuracy(study, capsys, *options):
    cli.main(
        [
            "predict",
            str(study.custom_run),
            str(study.directory / "test"),
            "--allow",
            NETWORK,
            *options,
        ]
    )
    table = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype=str)
    table = table[~table.file.str.endswith("copy.png")]  # which the study does not score
    return 100 * (table.file.str.split("/").str[-2] == table["class"].str.lstrip("'")).mean()


def test_git_url_installs_a_working_study_directory(tmp_path):
    study = Study(tmp_path / "my study", install_package(tmp_path, "git") / "python")
    study.run("--until", "prepare")
    assert len(list(study.results.glob("data/*/images.npz"))) == 2
    assert study.list_planned_jobs()["train_classifier"].total() == 1


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(SystemExit, match=r"already has config\.yaml"):
        cli.main(["init", str(tmp_path)])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_report_is_self_contained_and_escapes_names(study):
    report = (study.results / "report.html").read_text()
    for expected in (
        "it&#39;s mine; $(touch x) &amp; 50%",
        "&lt;b&gt;stop &amp; go_50%",
        "<td>007</td>",
        "<td>=café</td>",
        "cnn has no batch norm, so it is left unadapted",
        "The training images include 1 test image, which the scores leave out",
        "Test-time adaptation",
        "Temperature scaling",
        "mCE needs Vanilla",
    ):
        assert expected in report
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', report)
    )
    assert not (study.directory / "x").exists()
    duplicates = study.read_table("duplicates").to_numpy().tolist()
    assert duplicates == [["007/copy", "007/3", "test", "train", "pixels"]]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_tables_compile(study, tmp_path):
    tables = "\n\n".join(path.read_text() for path in study.results.glob("tables/*.tex"))
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(preamble + tables + r"\end{document}")
    run_command("pdflatex", "-halt-on-error", "paper.tex", cwd=tmp_path)
    assert tables.count(r"\toprule") == 8
    assert (tmp_path / "paper.pdf").exists()


def test_predict_gives_the_tables_accuracy(study, capsys):
    clean = study.read_table("metrics").query("classifier == @NETWORK and severity == 0")
    unadapted, adapted = (clean[clean.adaptation == name].iloc[0] for name in ("none", "batchnorm"))
    assert measure_cli_accuracy(study, capsys) == pytest.approx(unadapted.accuracy)
    options = ["--adapt", "--batch-size", "16", "--prior", str(adapted.N)]
    assert measure_cli_accuracy(study, capsys, *options) == pytest.approx(adapted.accuracy)


def test_the_models_work_in_the_users_own_loop(study):
    (variation,) = study.results.glob("variations/*")
    assert weatherproof.load_variation(variation, TINT).shift.mean() > 0  # snow brightens
    trained = weatherproof.load_classifier(study.custom_run, [NETWORK])
    images = torch.rand(6, 3, 20, 20)
    assert (tuple(trained.classes), trained.size) == (CLASSES, 20)
    tuned = fine_tune(study.custom_run, variation, [(images, torch.arange(6) % 3)], [NETWORK, TINT])
    learned = zip(tuned.parameters(), trained.network.parameters(), strict=True)
    assert sum((after - before).abs().sum() for after, before in learned) > 0.01


def test_editing_a_custom_class_reruns_its_dependants(study):
    path = study.directory / "examples/network.py"
    before = path.read_text()
    path.write_text(before.replace("ReLU", "GELU"))
    plan = study.list_planned_jobs()
    path.write_text(before)
    assert ["Perceptron" in name for name in plan["train_classifier"]] == [True]
    assert "train_variation" not in plan


def test_address_covers_package_init_and_files_that_a_class_reads(study, tmp_path):
    study_copy = study.copy_to(tmp_path)
    source = b"""
from examples.network import Perceptron

def Loading(classes, size, weights):
    return Perceptron(classes, size)
"""
    files = {"pkg/__init__.py": b"A = 1", "pkg/net.py": source, "w.pt": b"1", "tables/t.pt": b"1"}
    write_files(tmp_path, files)
    study_copy.settings = merge_configs(
        study.settings,
        {
            "classifiers": ["pkg.net:Loading"],
            "custom": {"pkg.net:Loading": {"weights": "w.pt"}},
            "reads": {"pkg.net:Loading": "tables"},
        },
    )

    def get_run_address():
        (name,) = study_copy.list_pending(methods=["vanilla"])["runs"]
        return name

    addresses = [get_run_address()]
    for name in ("pkg/__init__.py", "w.pt", "tables/t.pt"):
        with edit_temporarily(tmp_path / name, lambda content: content + b"0"):
            addresses.append(get_run_address())
    assert len(set(addresses)) == 4
    assert get_run_address() == addresses[0]


def test_test_labels_choose_neither_n_nor_the_temperature(study):
    before = study.read_table("metrics")
    swapped = {name.replace("test/007/", "test/=café/x"): x for name, x in FILES.items()}
    (study.directory / "signs.zip").write_bytes(create_zip(swapped))
    study.run("--until", "tabulate")
    after = study.read_table("metrics")
    assert not after.nll.equals(before.nll)
    assert after[["N", "temperature"]].equals(before[["N", "temperature"]])
    (choice,) = (json.loads(path.read_text()) for path in study.results.glob("priors/*/prior.json"))
    assert choice["errors"][str(choice["prior"])] == min(choice["errors"].values())
