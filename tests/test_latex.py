"""Display names, and the LaTeX tables of staged studies whose scores are known."""

import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from staged import FakeStudy

from support import create_dataset_files, create_tiny_config, write_files
from weatherproof.analysis.latex import MAX_ROWS, escape_latex, format_tabular
from weatherproof.config.settings import Config
from weatherproof.errors import UserError
from weatherproof.pipeline.plan.labels import Labels
from weatherproof.pipeline.plan.study import Plan
from weatherproof.schema.conditions import IMAGENET_C

needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_latex(study, name):
    """Return a table's rows as lists of cells, with `*` around bold text, and its footer."""
    text = (study.directory / "tables" / f"{name}.tex").read_text().replace(r"$\pm$", "±")
    body = re.sub(
        r"\\textbf\{(.*?)\}", r"*\1*", re.search(r"(?s)\\midrule(.*)\\bottomrule", text)[1]
    )
    lines = [line for line in body.splitlines() if line.endswith(r"\\") or line == r"\midrule"]
    rows = [[cell.strip() for cell in line.removesuffix(r"\\").split(" & ")] for line in lines]
    return rows, text.rpartition("\\noindent\n")[2]


def compile_latex(body, packages="booktabs,graphicx"):
    """Check that `body` compiles, and that nothing overflows the page."""
    document = (
        rf"\documentclass{{article}}\usepackage{{{packages}}}\parindent=0pt\begin{{document}}"
    )
    Path("paper.tex").write_text(document + body + r"\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "paper.tex"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    log = Path("paper.log").read_text(errors="replace")
    assert not re.findall("Overfull.*|Missing character.*", log)


def test_accuracy_table_has_means_over_severities_and_corruptions():
    def get_accuracy(scoring):
        scores = {"vanilla": (90, 60, 30), "mda": (80, 50, 70), "oracle": (99, 95, 95)}
        score = scores[scoring.method][["", "snow", "rain"].index(scoring.corruption)]
        return score - scoring.severity - 2 * scoring.seed

    changes = {"corruptions": ["snow", "rain"], "evaluation": {"severities": [1, 5]}}
    changes |= {"methods": ["vanilla", "oracle", "mda"], "labels": {"MDA": "Ours"}}
    study = FakeStudy(get_accuracy, seeds=[0, 1], **changes)
    rows, footer = read_latex(study, "accuracy")
    assert rows == [
        ["Vanilla", "*89.0 ± 1.4*", "*56.0 ± 1.4*", "26.0 ± 1.4", "41.0 ± 1.4"],
        ["Ours", "79.0 ± 1.4", "46.0 ± 1.4", "*66.0 ± 1.4*", "*56.0 ± 1.4*"],
        [r"\midrule"],
        ["Oracle5", "98.0 ± 1.4", "91.0 ± 1.4", "91.0 ± 1.4", "91.0 ± 1.4"],
    ]
    assert all(text in footer for text in ("severities 1 and 5", "2 seeds", "Oracle5 aside"))
    assert read_latex(study, "error")[0][1][-1] == "*44.0 ± 1.4*"
    assert set(study.read_table("metrics").method) == {"vanilla", "mda", "oracle"}


def test_site_study_shows_labels_everywhere_but_in_csv_keys_and_file_names(tmp_path):
    files = create_dataset_files(images_per_class=2)
    site_files = {name.replace("test/", "test-yard/"): image for name, image in files.items()}
    write_files(tmp_path / "photos", files | site_files)
    labels = {"yard": "Hof + Tor", "none": "Source", "batchnorm": "BN_1", "cnn-bn": "Net"}
    study = FakeStudy(
        lambda scoring: 50 + 20 * (scoring.adaptation == "batchnorm") + 5 * (not scoring.severity),
        dataset={"kind": "folder", "path": "photos"},
        corruptions=["yard"],
        classifiers=["cnn-bn"],
        evaluation={"adaptations": ["batchnorm", "sar"]},
        labels=labels | {"batchnorn": "unused"},
    )
    rows, footer = read_latex(study, "accuracy")
    assert rows == [
        ["Source", "55.0", "50.0"],
        [r"BN\_1", "*75.0*", "*70.0*"],
        ["SAR", "55.0", "50.0"],
    ]
    assert "Network: Net" in footer
    for path in study.directory.glob("tables/*.tex"):
        assert not re.findall("deviation|over seeds and|yard|everit", path.read_text())
    for name in ("metrics", "summary", "accuracy", "recipes"):
        table = study.read_table(name)
        assert set(table.adaptation) == {"none", "batchnorm", "sar"}
        assert set(table.corruption.dropna()) == {"yard"}
    assert "Vanilla + BN_1" in study.read_text("answer")
    assert "has no batchnorn. Did you mean batchnorm?" in study.read_text("notes")
    page = study.render_report()
    assert all(text in page for text in ("Results for Hof + Tor", "<td>Source<", "<td>BN_1<"))
    assert "recipes-yard" in study.figures
    assert page.count("<figure>") >= 3
    if shutil.which("pdflatex"):
        compile_latex("\n\n".join(map(Path.read_text, study.directory.glob("tables/*.tex"))))


def test_swept_custom_adapter_has_a_short_default_name():
    config = Config(evaluation={"adaptations": ["a.tta:Max", "b:Min", "c:Min"]})
    labels = Labels(config, ["custom.a.tta:Max.lr", "tent.rate", "sar.rate"])
    assert list(labels["adaptation"].values()) == ["none", "Max", "b:Min", "c:Min"]
    assert list(labels["setting"].values()) == ["lr", "tent.rate", "sar.rate"]
    evaluation = {"severities": [5], "adaptations": ["tent"], "streams": ["reset", "sorted"]}
    changes = {"sweep": {"tent.rate": [0.1, 0.2]}, "labels": {"tent.rate": "lr"}}
    study = FakeStudy(lambda _: 50, classifiers=["cnn-bn"], evaluation=evaluation, **changes)
    assert [row[0] for row in read_latex(study, "accuracy")[0]] == [
        *("None", "Tent (lr=0.1)", "Tent (lr=0.2)", r"\midrule"),
        *("Tent (lr=0.1, sorted)", "Tent (lr=0.2, sorted)"),
    ]
    assert "tent [tent.rate=0.1] (sorted)" in set(study.read_table("adapters").adaptation)


def test_labels_change_only_the_pages():
    plain, labelled = (Plan(create_tiny_config(labels=x)) for x in ({}, {"vanilla": "ERM"}))
    changed = labelled.index.jobs.keys() - plain.index.jobs.keys()
    assert {key.split("/")[0] for key in changed} == {"previews", "summaries", "plots", "reports"}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"vanilla": "MDA"}, "vanilla and mda would both be shown as 'MDA'"),
        ({"vanilla": "MDA5"}, "vanilla cnn and mda cnn overlay 5 would both be shown as 'MDA5'"),
        ({"vanilla": " "}, "vanilla has an empty label"),
        ({"vanilla": "A", "Vanilla": "B"}, "vanilla has two labels"),
    ],
)
def test_ambiguous_labels_are_rejected(labels, message):
    with pytest.raises(UserError, match=message):
        FakeStudy(lambda _: 50, methods=["vanilla", "mda"], labels=labels)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("é ß ε", r"\'{e} \ss{} $\varepsilon$"),
        ("a---b\n\nc", "a-{}-{}-b c"),
        ("ночь", r"{\ifdefined\Umathchar ночь\else noch'\fi}"),
    ],
)
def test_escaping_keeps_text_readable(text, expected):
    assert escape_latex(text) == expected


@needs_latex
def test_any_name_compiles_and_any_table_fits_its_page():
    codes = [*range(0x250), *range(0x370, 0x460), *range(0x1E00, 0x1F00), *range(0x2000, 0x2070)]
    names = ["[1] *ROWS", "夜 🌧", *(f"{chr(code)}x{chr(code)} y" for code in codes)]
    headings = [*IMAGENET_C[:15], r"\end{tabular} & 50% #"]
    table = pd.DataFrame({"class": names, **dict.fromkeys(headings[-3:], -1.0)})
    wide = pd.DataFrame({"class": names[:MAX_ROWS], **dict.fromkeys(headings, 99.9)})
    wide.attrs["names"] = dict.fromkeys(headings, "accuracy")
    compile_latex(format_tabular(table, "50% & $") + "\n" + format_tabular(wide, "A."))
    compile_latex(format_tabular(table[:2], ""), packages="booktabs")
