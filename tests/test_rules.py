"""The rules name what their jobs read and write."""

import re

import pytest

from support import ROOT, Study, create_dataset_files, create_tiny_config, write_files
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.stages import STAGES

RULE_TEXT = "".join(path.read_text() for path in (ROOT / "workflow/rules").glob("*.smk"))
# As `weatherproof init` of release 0.2 wrote it, without its comments.
OLD_SNAKEFILE = """
from weatherproof.layout import WORKFLOW
configfile: "config.yaml"
report: str(WORKFLOW / "report" / "workflow.rst")
for name in ("common", "data", "variation", "training", "evaluation", "report", "tools"):
    include: str(WORKFLOW / "rules" / f"{name}.smk")
rule all:
    default_target: True
    input:
        PLAN.summary.output,
rule variations:
    input:
        PLAN.preview.output,
"""


def get_rule_text(stage):
    variable = re.search(rf'(\w+) = Stage\("{stage}"\)', RULE_TEXT)[1]
    return next(rule for rule in RULE_TEXT.split("\nrule ") if f" {variable}.marker," in rule)


@pytest.mark.parametrize("stage", STAGES)
def test_rule_names_its_script_and_result(stage):
    assert f'script("{STAGES[stage].script}.py")' in get_rule_text(stage)
    assert STAGES[stage].output in get_rule_text(stage).split('"""')[1]


def test_rules_name_every_planned_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path / "images", create_dataset_files())
    config = create_tiny_config(
        dataset={"kind": "folder", "path": "images", "validation": 0.25},
        classifiers=["cnn-bn"],
        methods=["mda", "oracle"],
        variations=["overlay", "auto"],
        batchnorm={"prior": "auto"},
        evaluation={
            "adaptations": ["none", "batchnorm", "batchnorm-site", "eata"],
            "holdout_corruptions": ["haze"],
        },
    )
    roles = {(job.stage, role) for job in Plan(config).index.jobs.values() for role in job.inputs}
    assert {("predictions", "prior"), ("evaluations", "state"), ("sites", "sets")} <= roles
    assert [role for stage, role in roles if f'.input("{role}")' not in get_rule_text(stage)] == []


def test_snakefile_of_an_earlier_release_plans_the_same_jobs(tmp_path):
    study = Study(tmp_path, methods=["mda"])
    expected = study.list_planned_jobs()
    assert {"train_variation", "train_classifier", "publish_report"} <= set(expected)
    (tmp_path / "Snakefile").write_text(OLD_SNAKEFILE)
    assert study.list_planned_jobs() == expected
