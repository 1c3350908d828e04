"""Study directories that earlier releases made, with their own Snakefile, profiles and config.

fixtures/make_studies.py wrote them with those releases' code.
"""

import itertools
import shutil
import sys
from unittest import mock

import pytest
import yaml
from jobs import enter_study, plan_study, run_jobs
from pins import STUDY_FILES, get_pin_file, list_result_names

from support import ROOT, TINY, Study, edit_temporarily, send_sigterm
from weatherproof import load_classifier, load_variation
from weatherproof.config.loading import merge_configs
from weatherproof.errors import UserError
from weatherproof.pipeline.migrations import format1
from weatherproof.runtime.tensors import read_tensors, write_tensors
from weatherproof.variation import loop

NETWORK = "cnn_like.network:Perceptron"  # shares a prefix with a built-in name
TRAINING_STAGES = {"runs", "variations", "judges"}


@pytest.fixture(params=["0.1", "0.2"])
def study(request, tmp_path):
    archive = ROOT / f"tests/fixtures/study-{request.param}.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().partition("keep_finished")[0])  # 0.2's upgrade step
    return Study(tmp_path, sys.executable, **yaml.safe_load((tmp_path / "study.yaml").read_text()))


def test_upgrade_retrains_nothing_and_preserves_scores(study):
    models, metrics = study.snapshot_models(), study.read_table("metrics")
    tables = set(study.results.glob("tables/[!.]*"))
    assert len(models) == 4
    shutil.rmtree(study.results / "data")
    study.run()
    assert study.snapshot_models() == models
    columns = ["run", "adaptation", "severity", "accuracy"]
    assert study.read_table("metrics")[columns].equals(metrics[columns])
    assert study.read_table("metrics").ece.tolist() == pytest.approx(metrics.ece.tolist(), abs=1e-3)
    assert tables <= set(study.results.glob("tables/*"))
    assert not any(study.results.glob("*/*.yours-*"))
    assert study.list_planned_jobs() == {}
    assert "Trained models" not in study.run("superseded")
    assert not TRAINING_STAGES & set(study.list_pending(study="another"))


@pytest.mark.parametrize("study", ["0.2"], indirect=True)
def test_images_and_predictions_are_reused(study):
    assert not {"data", "predictions", *TRAINING_STAGES} & set(study.list_pending())


def test_stored_weights_load(study):
    (variation,), runs = study.results.glob("variations/*"), study.results.glob("runs/*")
    assert load_variation(variation).z_size == 8
    class_count = 3 if study.settings["dataset"]["kind"] == "folder" else 14
    with enter_study(study.directory):
        assert [len(load_classifier(run, NETWORK).classes) for run in runs] == [class_count] * 2


def test_code_edits_are_detected_before_and_after_the_upgrade(study):
    def list_retrained():
        return ["Perceptron" in name for name in study.list_pending().get("runs", [])]

    network = study.directory / "cnn_like/network.py"
    with edit_temporarily(network, lambda code: code.replace(b"ReLU", b"GELU")):
        assert list_retrained() == [True]
    study.run_in_process("predictions")
    with edit_temporarily(network, lambda code: code + b"print('loaded')\n"):
        assert list_retrained() == []
    (study.directory / "cnn_like/__init__.py").write_text("SCALE = 2")
    assert list_retrained() == [True]


def test_outdated_published_tables_are_removed(study):
    assert (study.results / "tables/table3-mrr.csv").exists()
    del study.settings["custom"]
    study.run_in_process(classifiers=["cnn-bn"])
    assert not (study.results / "tables/table3-mrr.csv").exists()


@pytest.mark.parametrize("study_file", STUDY_FILES, ids=lambda path: path.stem)
def test_shipped_studies_keep_their_result_directories(study_file, tmp_path):
    message = "if a revision or the study file moved these, run `make pins`"
    assert get_pin_file(study_file).exists(), message
    expected = get_pin_file(study_file).read_text().split()
    assert list_result_names(study_file, tmp_path) == expected, message


def test_format_1_addresses_are_computed_only_until_their_first_use(study):
    is_format1 = study.settings["dataset"]["kind"] != "folder"
    (study.results / "runs" / f"{next(study.results.glob('runs/*')).name}.zip").touch()
    with mock.patch.object(format1, "compute_address", wraps=format1.compute_address) as compute:
        study.list_pending(training={"epochs": 7})  # the same job names, with other hashes
        assert compute.called == is_format1
        study.run_in_process("predictions")
        compute.reset_mock()
        assert not TRAINING_STAGES & set(study.list_pending())
    assert not TRAINING_STAGES & {call.args[0].stage for call in compute.call_args_list}
    assert (study.results.parent / format1.ALIASES_FILE).exists() == is_format1


@pytest.mark.parametrize("name", ["munit", "overlay"])
def test_learner_checkpoint_of_format_1_resumes(name, tmp_path):
    def run_job(directory, signal_step):
        """Run the job, and stop it after `signal_step` steps unless that is None."""
        directory.mkdir(exist_ok=True)
        with enter_study(directory), mock.patch.object(loop, "Stopwatch") as stopwatch:
            stopwatch.return_value.pop_median.return_value = 0
            steps = itertools.count(1)
            stopwatch.return_value.record_step = lambda: (
                next(steps) == signal_step and send_sigterm()
            )
            plan = plan_study(merge_configs(TINY, settings))
            run_jobs(plan, plan.list_stage_jobs("variations"))
        (weights,) = directory.glob("results/*/variations/*/weights.safetensors")
        return weights.read_bytes()

    settings = {"methods": ["mda"], "variations": [name], name: {"iterations": 4, "width": 4}}
    resumed, uninterrupted = tmp_path / "resumed", tmp_path / "uninterrupted"
    with pytest.raises(UserError, match="Stopped after step 2"):
        run_job(resumed, 2)
    (path,) = resumed.glob("results/*/variations/*/checkpoint.safetensors")
    tensors, description = read_tensors(path)
    for new, old in [("discriminator", "judge"), ("generator", "pupil"), ("ema", "average")]:
        tensors = {key.replace(f"module/{new}", f"module/{old}"): x for key, x in tensors.items()}
    assert any(key.startswith("module/judge") for key in tensors)
    write_tensors(path, tensors, description)
    assert run_job(resumed, None) == run_job(uninterrupted, None)
