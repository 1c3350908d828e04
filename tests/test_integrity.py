"""Damaged and edited results are detected, and a rerun gives its reason."""

import hashlib
import os
import shutil
import time
from contextlib import chdir

import numpy as np
import pytest
from safetensors.numpy import save_file
from staged import run_stages

from support import SIGNS, create_dataset_files, create_tiny_config, encode_image, write_files
from weatherproof.pipeline import integrity
from weatherproof.pipeline.job import Code, Cost
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake.preflight import iterate_notices
from weatherproof.pipeline.store.index import JobIndex
from weatherproof.pipeline.store.rerun_reasons import RerunExplainer, _compare_settings
from weatherproof.runtime.files import read_json, write_json
from weatherproof.schema.framing import Framing
from weatherproof.schema.jobs import PretrainedSettings
from weatherproof.schema.settings import Compute
from weatherproof.schema.spec import Spec


def zero_bytes(path, start, count):
    """As a crash or a sparse copy does, keeping the size and the modification time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(count))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("value_count", [100, 100_000])
@pytest.mark.parametrize(
    ("suffix", "has_checksum"), [(".npz", False), (".npz", True), (".safetensors", True)]
)
def test_zeroed_bytes_are_detected(suffix, has_checksum, value_count, tmp_path):
    path, arrays = tmp_path / f"output{suffix}", {"values": np.full(value_count, np.pi)}
    for start in (0, 300, 8 * value_count):
        np.savez(path, **arrays) if suffix == ".npz" else save_file(arrays, path)
        if has_checksum:
            integrity.write_checksum(path)
        assert integrity.is_intact(path)
        wait_for_new_ctime()
        zero_bytes(path, start, 40)
        assert not integrity.is_intact(path)


def wait_for_new_ctime():
    time.sleep(0.02)  # the kernel's timestamps advance once a tick


def test_unchanged_result_is_not_read_again(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "output.npz", values=np.ones(100_000))
    integrity.write_checksum(path)
    monkeypatch.delattr(hashlib, "file_digest")
    assert integrity.is_intact(path)


def plan_study(**changes):
    return Plan(create_tiny_config(dataset={"kind": "folder", "path": "images"}, **changes))


def list_notices(**changes):
    plan = plan_study(**changes)
    return "\n".join(iterate_notices(plan, plan.list_pending_jobs()))


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    write_files(directory / "images", create_dataset_files())
    with chdir(directory):
        run_stages(plan_study(), "runs")
    return directory


@pytest.fixture
def run(trained_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained_directory, tmp_path, dirs_exist_ok=True))
    (run,) = plan_study().list_stage_jobs("runs")
    return run


def test_in_place_edit_changes_no_other_study_and_is_repaired(run):
    original = run.output.read_bytes()
    (other_run,) = run_stages(plan_study(study="other"), "runs")
    zero_bytes(run.output, len(original) - 40, 40)
    edited_weights = run.output.read_bytes()
    assert other_run.output.read_bytes() == original != edited_weights
    run_stages(plan_study(), "runs")
    assert run.output.read_bytes() == original
    assert [path.read_bytes() for path in run.directory.glob("weights.damaged-*")] == [
        edited_weights
    ]


def test_hard_link_of_an_earlier_release_is_replaced_by_a_copy(run, tmp_path):
    os.link(run.output, link := tmp_path / "link")
    run_stages(plan_study(), "runs")
    assert not link.samefile(run.output)
    assert link.read_bytes() == run.output.read_bytes()


def test_only_a_rerun_is_explained(run):
    assert "again" not in list_notices(seeds=[0, 1], methods=["vanilla", "at"])
    assert "because classifier.width has changed from 4 to 8" in list_notices(cnn={"width": 8})
    zero_bytes(run.output, run.output.stat().st_size - 40, 40)
    assert "because the stored result is damaged or was edited" in list_notices()


def test_changed_image_is_explained(run, tmp_path):
    write_files(tmp_path, {"images/train/a/0.png": encode_image(SIGNS.images[0])})
    assert "because the dataset's files or labels have changed: vanilla" in list_notices()


def test_changed_image_reading_is_explained(run):
    """Rewrite the results as if a release with another `converted` had stored them."""
    old_address = "data/train-000000000000"
    data_directory = (run.study_directory / run.inputs["clean"][0]).rename(
        run.study_directory / old_address
    )
    run_directory = run.directory.rename(run.directory.with_name(f"{run.name}-000000000000"))
    data_record, run_record = (path / "record.json" for path in (data_directory, run_directory))
    settings = read_json(data_record)["settings"] | {"converted": True}
    write_json(data_record, read_json(data_record) | {"settings": settings})
    write_json(run_record, read_json(run_record) | {"inputs": {"clean": [old_address]}})
    assert "because this release reads some of the dataset's images differently" in list_notices()


def test_new_labels_are_not_attributed_to_a_release():
    old = {"identity": "a", "paired": False}
    assert [*_compare_settings(old, {"identity": "b"})] == [
        "the dataset's files or labels have changed"
    ]
    assert "this release splits" in next(_compare_settings(old, {"identity": "a"}))


def test_changed_checkpoint_is_explained(tmp_path):
    def create_job(checkpoint_hash):
        settings = PretrainedSettings(
            classifier=Spec(name="timm/x", options={}), framing=Framing(32), weights=checkpoint_hash
        )
        index = JobIndex(tmp_path / "study", Compute())
        return index, index.add_job("pretrained", "x", settings, {}, Code(), Cost(1, 1, 1))

    _, old_job = create_job("a")
    old_job.write_record()
    save_file({}, old_job.output)
    index, job = create_job("b")
    assert RerunExplainer(index.jobs).list_reasons(job) == ["the pretrained checkpoint has changed"]
