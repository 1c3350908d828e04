"""One finished study, and what would run after each kind of change."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import (
    ROOT,
    SIGNS,
    Study,
    create_dataset_files,
    edit_temporarily,
    encode_image,
    write_files,
)

MODEL_BASED_METHODS = ["mda", "mrt", "mat", "mdat", "mrat"]
METHODS = ["vanilla", "at", "augmix", *MODEL_BASED_METHODS]
AGGREGATION_RULES = {"publish_report", "tabulate", "plot", "write_report", "all"}
PAGE_STAGES = {"summaries", "plots", "reports"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("a study")
    write_files(directory / "my images", create_dataset_files())
    dataset = {"kind": "folder", "path": "my images"}
    study = Study(directory, dataset=dataset, methods=METHODS, variations=["munit"])
    study.run_in_process()
    return study


def edit_module_logic(study, module):
    return edit_temporarily(
        study.directory / "src/weatherproof" / module, lambda code: code + b"NEW = 1\n"
    )


def get_retrained_methods(plan):
    """Return the methods that `list_planned_jobs` or `list_pending` would train."""
    return {name.split("-")[0] for name in plan.get("train_classifier") or plan.get("runs", [])}


def test_the_papers_study_plans_its_grid(tmp_path):
    paper = Study(tmp_path)
    paper.settings = {"study": "paper"}
    plan = paper.list_planned_jobs()
    assert (plan["train_classifier"].total(), plan["train_variation"].total()) == (115, 4)
    assert "train_classifier" not in paper.list_planned_jobs("variations")
    assert not (tmp_path / "results").exists()


def test_tables_have_their_documented_columns(study):
    run = ["classifier", "method", "variation", "train_corruption", "train_severity", "seed"]
    metrics = study.read_table("metrics")
    assert list(metrics)[:11] == [*run, "adaptation", "corruption", "severity", "accuracy", "ece"]
    assert list(study.read_table("training"))[:10] == [*run, "epoch", "steps", "seconds", "loss"]
    assert len(metrics) == 8 * 6
    assert metrics[metrics.method == "at"].train_severity.isna().all()
    report = (study.results / "report.html").read_text()
    assert "With one seed there are no standard deviations" in report
    assert "synthetic" in report


def test_every_result_records_its_provenance(study):
    outputs = [*study.results.glob("*/*/*.safetensors"), *study.results.glob("*/*/*.npz")]
    assert len(outputs) == 8 + 1 + 1 + 8 + 8
    for output in outputs:
        record = json.loads(output.with_name("record.json").read_text())
        assert all(record[key] for key in ("settings", "version", "data", "hardware"))
        assert "numpy" in record["libraries"]


def test_cosmetic_changes_run_nothing(study):
    for path in study.directory.rglob("*"):
        if "results" not in path.parts or path.name == "images.npz":
            path.touch()
    comment = edit_temporarily(
        study.directory / "src/weatherproof/training/loop.py",
        lambda code: code.replace(b"The epoch loop", b"Reworded") + b"# A comment\n",
    )
    with comment:
        study.settings = dict(reversed(study.settings.items()))
        assert study.list_planned_jobs(search={"radius": 1.0}, augmix={"alpha": 1}) == {}
    shutil.rmtree(study.directory / ".snakemake")
    assert study.list_planned_jobs("--config", "training={epochs: 2}", "seeds=0") == {}


def test_an_added_seed_runs_only_its_own_jobs(study):
    plan = study.list_planned_jobs(seeds=[0, 1])
    assert set(plan) - AGGREGATION_RULES == {"train_classifier", "predict"}
    assert get_retrained_methods(plan) == set(METHODS)
    assert all("seed1" in name for name in plan["train_classifier"] + plan["predict"])


def test_an_added_method_runs_only_its_own_jobs(study):
    plan = study.list_pending(methods=[*METHODS, "oracle"])
    assert (get_retrained_methods(plan), len(plan["predictions"])) == ({"oracle"}, 1)


def test_an_added_corruption_retrains_no_baseline(study):
    plan = study.list_pending(corruptions=["snow", "rain"])
    assert get_retrained_methods(plan) == set(MODEL_BASED_METHODS)
    assert all("rain" in name for stage in set(plan) - PAGE_STAGES for name in plan[stage])


@pytest.mark.parametrize(
    ("change", "methods"),
    [
        ({"search": {"steps": 3}}, {"mat", "mdat", "mrat"}),
        ({"search": {"samples": 4}}, {"mrt", "mrat"}),
        ({"munit": {"iterations": 4}}, set(MODEL_BASED_METHODS)),
    ],
)
def test_a_setting_retrains_the_methods_that_read_it(study, change, methods):
    plan = study.list_pending(**change)
    assert get_retrained_methods(plan) == methods
    assert ("variations" in plan) == ("munit" in change)


def test_bins_and_plotting_code_touch_no_model(study):
    assert set(study.list_pending(evaluation={"ece_bins": 10})) == PAGE_STAGES
    with edit_module_logic(study, "report/curves.py"):
        assert set(study.list_planned_jobs()) == AGGREGATION_RULES - {"tabulate"}


def test_code_edit_retrains_its_dependants_and_prints_the_reason(study):
    with edit_module_logic(study, "methods/adversarial.py"):
        output = study.run("-n")
        assert output.count("rule train_classifier:") == 1
        assert "because weatherproof.methods.adversarial has changed: at-cnn-seed0." in output
    with edit_module_logic(study, "training/loop.py"):
        plan = study.list_planned_jobs()
        assert get_retrained_methods(plan) == set(METHODS)
        assert "train_variation" not in plan


def replace_in_module(study, module, old, new):
    path = study.directory / "src/weatherproof" / module
    return edit_temporarily(path, lambda code: code.replace(old.encode(), new.encode()))


def test_reworded_messages_retrain_nothing(study):
    with (
        replace_in_module(
            study, "runtime/checkpoint.py", "resuming after step", "going on from step"
        ),
        replace_in_module(
            study, "runtime/checkpoint.py", "Training diverged", "Training went astray"
        ),
    ):
        assert study.list_planned_jobs() == {}


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        ("registry/built_in.py", "cnn:Cnn", "cnn:BatchNormCnn"),
        ("runtime/machine.py", '"bfloat16" if has_fast', '"float32" if has_fast'),
        ("runtime/stopwatch.py", "statistics.median", "statistics.mean"),
        ("models/cnn.py", "flatten(1))", "flatten(1)).flip(1)"),
    ],
    ids=["another class", "precision", "timing", "forward"],
)
def test_an_edit_that_changes_results_retrains(module, old, new, study):
    with replace_in_module(study, module, old, new):
        assert get_retrained_methods(study.list_planned_jobs()) == set(METHODS)


def test_the_papers_values_are_part_of_the_tables(study):
    with replace_in_module(study, "analysis/paper-values.csv", "76.1", "67.1"):
        assert set(study.list_planned_jobs()) == AGGREGATION_RULES


def test_a_release_retrains_only_what_its_revisions_name(study, tmp_path):
    released = study.copy_to(tmp_path)
    package = tmp_path / "src/weatherproof"
    (package / "training/passes.py").rename(package / "training/counting.py")
    revision = 'REVISIONS.append(Revision(("methods/mrt",), "MRT breaks ties anew"))\n'
    with (
        replace_in_module(released, "training/step.py", "training.passes", "training.counting"),
        edit_module_logic(released, "methods/model_based.py"),
        edit_temporarily(
            package / "pipeline/store/revisions.py", lambda code: code + revision.encode()
        ),
    ):
        command = [sys.executable, "-c", "import release; release.ship_fingerprints()"]
        paths = {"PYTHONPATH": f"{tmp_path / 'src'}:{ROOT / 'tests'}"}
        subprocess.run(command, env=os.environ | paths, check=True)
        plan = released.list_planned_jobs()
        assert get_retrained_methods(plan) == {"mrt"}
        assert set(plan) - AGGREGATION_RULES == {"train_classifier", "predict"}
        assert "because MRT breaks ties anew: mrt-cnn-munit-snow-5-seed0." in released.run("-n")


def test_another_study_reuses_what_is_finished_and_outlives_it(study, tmp_path):
    study_copy = study.copy_to(tmp_path)
    assert set(study_copy.list_pending(study="other")) == PAGE_STAGES
    assert "finished results of the study tiny" in study_copy.run(study="other")
    expected = study_copy.read_table("metrics")
    shutil.rmtree(study_copy.results)
    study_copy.results = study_copy.results.with_name("other")
    assert study_copy.list_planned_jobs(study="other") == {}
    assert study_copy.read_table("metrics").equals(expected)
    assert len(study_copy.snapshot_models()) == 8 + 1 + 1


def test_transfer_and_validation_use_their_own_images(study, tmp_path):
    study_copy = study.copy_to(tmp_path)
    overrides = {"methods": ["mda"], "train_corruptions": ["snow"]}
    study_copy.run_in_process(
        **overrides, corruptions=["snow", "haze"], evaluation={"transfer": True}
    )
    scores = study_copy.read_table("metrics").set_index(["corruption", "severity"]).accuracy
    (row,) = study_copy.read_table("transfer").to_dict("records")
    assert (row["on snow"], row["on haze"]) == (scores["snow", 5], scores["haze", 5])
    assert set(study_copy.read_table("summary").corruption) == {"snow"}

    for image in (tmp_path / "my images").glob("test/*/*"):
        image.write_bytes(image.read_bytes()[:100])  # planning reads its header, and no job more
    tuning = {"dataset": {"validation": 0.25}, "evaluation": {"split": "validation"}}
    study_copy.run_in_process(methods=["vanilla"], **tuning)
    metrics = study_copy.read_table("metrics")
    assert (set(metrics.split), set(metrics.images)) == ({"validation"}, {9})
    assert set(study_copy.read_table("datasets").split) == {"train"}


def test_new_contents_rerun_what_depends_on_them(study):
    other = encode_image(SIGNS.images[0])
    with edit_temporarily(study.directory / "my images/train/a/0.png", lambda _: other):
        assert get_retrained_methods(study.list_pending()) == set(METHODS)
    with edit_temporarily(study.directory / "my images/test/a/0.png", lambda _: other):
        assert set(study.list_pending()) - PAGE_STAGES == {"data", "predictions", "duplicates"}


def test_reverted_setting_recomputes_nothing_and_prune_deletes_the_trial(study):
    original_metrics, fewer_methods = study.read_table("metrics"), {"methods": ["vanilla", "mrt"]}
    assert set(study.list_pending(**fewer_methods)) == PAGE_STAGES
    study.run_in_process(**fewer_methods, search={"samples": 2})
    trial_metrics = study.read_table("metrics")
    assert set(trial_metrics.method) == {"vanilla", "mrt"}
    assert not (study.results / "tables/table2-welch.csv").exists()
    (superseded,) = set(trial_metrics.run) - set(original_metrics.run)

    shutil.rmtree(study.directory / ".snakemake")
    assert set(study.list_planned_jobs()) == {"publish_report", "all"}
    study.run()
    assert study.read_table("metrics").equals(original_metrics)
    assert superseded in study.run("superseded")
    assert (study.results / superseded).exists()
    study.run("prune", "--config", "confirm=yes")
    assert not (study.results / superseded).exists()
    assert study.list_planned_jobs() == {}


def test_auxiliary_targets_run(study):
    study.run("variations")
    assert "data:image/png" in (study.results / "variations.html").read_text()
    assert "runs: 8 of 8 finished" in study.run("progress")
    assert "runs: oracle" in study.run("estimate", methods=["vanilla", "oracle"])
    study.run("--report", "provenance.html")
    assert "severity-snow" in (study.directory / "provenance.html").read_text()
