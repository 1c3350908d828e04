"""A user's rule takes the published tables and the best model as input."""

import pytest
from staged import finish_study

from support import Study

USER_RULES = """
rule copy_results:
    input:
        table="results/tiny/tables/validation.csv",
        weights="results/tiny/best/weights.safetensors",
    output:
        table="results/tiny/tables/copy.csv",
        weights="copy.safetensors",
    shell:
        "cp {input.table} {output.table} && cp {input.weights} {output.weights}"

rule copy_table:
    input:
        "results/{study}/tables/{name}.csv",
    output:
        "results/{study}/tables/{name}.bak",
    run:
        shell("cp {input} {output}")

rule fail:
    input:
        "results/tiny/best/weights.safetensors",
    shell:
        "false"
"""


def create_study(directory):
    study = Study(directory, dataset={"validation": 0.25})
    with (directory / "Snakefile").open("a") as snakefile:
        snakefile.write(USER_RULES)
    return study


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    study = create_study(tmp_path_factory.mktemp("targets"))
    finish_study(study)
    return study


@pytest.fixture
def study(finished_study, tmp_path):
    study = finished_study.copy_to(tmp_path)
    models = study.snapshot_models()
    yield study
    assert models.items() <= study.snapshot_models().items()


def test_fresh_study_is_planned_for_a_user_rule(tmp_path):
    rules = set(create_study(tmp_path).list_planned_jobs("copy_results"))
    assert {"train_classifier", "publish_file", "copy_results"} <= rules
    assert not (tmp_path / "results").exists()


def test_changed_setting_reaches_a_user_rule(study):
    table, changes = study.results / "tables/validation.csv", {"training": {"epochs": 1}}
    assert "Finished in" not in study.run("copy_results")
    old_weights = (study.directory / "copy.safetensors").read_bytes()
    table.write_text("edited")
    output = study.run("copy_results", **changes)
    assert "Trained again, because training.epochs has changed from 2 to 1" in output
    new_weights = (study.directory / "copy.safetensors").read_bytes()
    assert new_weights != old_weights
    assert new_weights in [content for _, content in study.snapshot_models().values()]
    assert study.read_table("copy").equals(study.read_table("validation"))
    assert [path.read_text() for path in table.parent.glob("validation.yours-*")] == ["edited"]
    assert study.list_planned_jobs("copy_results", **changes) == {}
    snakefile = study.directory / "Snakefile"
    snakefile.write_text(snakefile.read_text().replace("cp {input.table}", "cp -p {input.table}"))
    assert set(study.list_planned_jobs("copy_results", **changes)) == {"copy_results"}


def test_forcing_failing_and_deleting_lose_no_model_or_user_file(study):
    user_table = study.results / "tables/own+1.csv"
    user_table.write_text("own")
    targets = ["copy_results", "fail", "results/tiny/tables/own+1.bak"]
    misspelt_target = "results/tiny/tables/metricz.csv"
    force_options = ["--forcerun", "publish_report", "results/tiny/best/weights.safetensors"]
    output = study.run(*targets, misspelt_target, *force_options, expect_success=False)
    assert "Error in rule fail" in output
    assert f"does not produce {misspelt_target}" in output
    assert "tables/metrics.csv, " in output
    assert user_table.read_text() == "own"
    assert user_table.with_suffix(".bak").read_text() == "own"
    assert (study.directory / "copy.safetensors").exists()
    study.run(*targets, "--delete-all-output")
    assert user_table.exists()
    assert not (study.results / "best/weights.safetensors").exists()
    assert set(study.list_planned_jobs("copy_results")) == {
        "publish_report",
        "publish_file",
        "copy_results",
    }
