"""The weights that a pretrained network starts from: users' checkpoints, and the hub's pins."""

import argparse
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from staged import run_stages
from torch import nn

from support import SIGNS, create_dataset_files, create_tiny_config, have_equal_weights, write_files
from weatherproof import load_classifier
from weatherproof.config.checkpoints import PINS_FILE, resolve_checkpoint
from weatherproof.config.checks import list_network_notices
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.models.checkpoints import load_user_network
from weatherproof.models.pretrained import Timm
from weatherproof.models.weights import TrainedClassifier
from weatherproof.pipeline.plan.study import Plan
from weatherproof.schema.framing import Framing
from weatherproof.schema.spec import Spec
from weatherproof.schema.weights import WeightsSource

NAME, RESNET = "test_checkpoints:Net", "timm/test_resnet.r160_in1k"
WORDNET_IDS = ["n01443537", "n02504458"]  # ImageNet's classes 1 and 386


class Net(nn.Sequential):
    def __init__(self, classes, size):
        pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        super().__init__(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), *pooling, nn.Linear(4, classes))


class AttributeDict(dict):
    """As Lightning stores its hyperparameters."""


def create_file(name):
    Path(name).touch()


class CreatesFile:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return self.function, (Path("created"),)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_checkpoint(content, value="weights.pt", classes=("a", "b")):
    torch.save(content, "weights.pt")
    return load_user_network(Spec(name=NAME, options={}), 16, WeightsSource.parse(value), classes)


def add_prefix(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def plan_study(classes=WORDNET_IDS, **settings):
    path = write_files(Path("-".join(classes)), create_dataset_files(classes, images_per_class=3))
    dataset = {"kind": "folder", "path": str(path), "size": 32, "validation": 0}
    return Plan(create_tiny_config(dataset=dataset, compute={"precision": "float32"}, **settings))


WRAPPERS = {
    "DataParallel": lambda state: add_prefix("module.", state),
    "compile and DDP": lambda state: add_prefix("module._orig_mod.", state),
    "compiled layer": lambda state: {k.replace("0.", "0._orig_mod."): x for k, x in state.items()},
    "AveragedModel": lambda state: {"n_averaged": torch.tensor(1), **add_prefix("module.", state)},
    "Lightning": lambda state: {
        "state_dict": add_prefix("model.", state) | {"loss.weight": torch.ones(2)},
        "hyper_parameters": AttributeDict(lr=0.1),
    },
    "training script": lambda state: {
        "model_state_dict": state,
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(4)}}},
        "args": argparse.Namespace(data=Path("images")),
        "best_accuracy": np.float64(0.9),
        "losses": np.ones(3),
    },
    "old torch": lambda state: {k: x for k, x in state.items() if "tracked" not in k},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_checkpoint_loads_as_it_was_saved(wrapper):
    network = Net(2, 16)
    assert have_equal_weights(load_checkpoint(WRAPPERS[wrapper](network.state_dict()))[0], network)


def test_several_state_dicts_need_a_prefix():
    model, ema = Net(2, 16), Net(2, 16)
    content = {"model": model.state_dict(), "ema": add_prefix("module.", ema.state_dict())}
    with pytest.raises(UserError, match=r"Name one: weights.pt#ema.module, weights.pt#model"):
        load_checkpoint(content)
    with pytest.raises(UserError, match="no state dict has the prefix 'teacher'"):
        load_checkpoint(content, "weights.pt#teacher")
    assert have_equal_weights(load_checkpoint(content, "weights.pt#ema")[0], ema)


def test_loading_runs_no_code():
    network = Net(2, 16)
    loaded, _ = load_checkpoint({"model": network.state_dict(), "extra": CreatesFile(create_file)})
    assert have_equal_weights(loaded, network)
    with pytest.raises(UserError, match="without running code"):
        load_checkpoint({"model": network.state_dict(), "extra": CreatesFile(Path.touch)})
    assert not Path("created").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (Net(2, 16), "no state dict"),
        (nn.Sequential(*[*Net(2, 16)][:2]).state_dict(), "lacks the keys 4.weight, 4.bias"),
        (Net(2, 16).state_dict() | {"5.weight": torch.ones(1)}, "Unexpected key"),
    ],
)
def test_checkpoint_of_another_network_is_refused(content, message):
    with pytest.raises(UserError, match=message):
        load_checkpoint(content)


@pytest.mark.parametrize(
    ("output_count", "dataset_classes", "second_class"),
    [
        (2, WORDNET_IDS, WORDNET_IDS[1]),
        (1000, WORDNET_IDS, WORDNET_IDS[0]),
        (7, ["a", "b"], "output 1 of 7"),
    ],
)
def test_classes_follow_the_checkpoints_outputs(output_count, dataset_classes, second_class):
    _, classes = load_checkpoint(Net(output_count, 16).state_dict(), classes=dataset_classes)
    assert (len(classes), classes[1]) == (output_count, second_class)


def test_timm_checkpoint_passes_through_timms_filter():
    """timm discards the attention masks that its earlier releases stored."""
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=2)
    torch.save(model.state_dict() | {"layers.0.blocks.1.attn_mask": torch.ones(1)}, "weights.pt")
    spec = Spec(name="timm/swin_tiny_patch4_window7_224", options={})
    network, _ = load_user_network(spec, 224, WeightsSource("weights.pt"), ["a", "b"])
    assert have_equal_weights(network.body, model)


def test_checkpoint_with_other_classes_is_fine_tuned_with_a_new_head():
    torch.save((network := Net(1000, 32)).state_dict(), "weights.pt")
    plan = plan_study(classifiers=[NAME], weights={NAME: "weights.pt"}, training={"rate": 1e-9})
    tuned = load_classifier(run_stages(plan, "runs")[0].output, allow=NAME)
    assert (tuned.classes, tuned.network[4].out_features) == (WORDNET_IDS, 2)
    torch.testing.assert_close(tuned.network[0].weight, network[0].weight)


def test_stored_model_is_a_starting_point_and_keeps_its_head():
    name = "timm/test_vit.r160_in1k"
    save_file(timm.create_model(name[5:], num_classes=5).state_dict(), "weights.safetensors")
    first = plan_study(study="site", classifiers=[name], weights={name: "weights.safetensors"})
    Path("results/site/best").mkdir(parents=True)
    shutil.copy(run_stages(first, "runs")[0].output, "results/site/best")
    settings = {"classifiers": [name], "weights": {name: "results/site/best"}}
    (run,) = run_stages(plan_study(**settings, training={"rate": 1e-9}), "runs")
    images = convert_to_tensor(SIGNS.images[:4])
    expected = load_classifier("results/site/best").network(images)
    torch.testing.assert_close(load_classifier(run.output).network(images), expected)
    with pytest.raises(UserError, match="each run would train again"):
        plan_study(study="site", **settings)


def test_stored_model_with_patch_pooling_is_evaluated_and_fine_tuned():
    name, images = "timm/test_vit.r160_in1k", convert_to_tensor(SIGNS.images[:4])
    network = Timm(name, 2, 48, 48, pools_patches=True).eval()
    spec = Spec(name=name, options={"input_size": 48, "pools_patches": True})
    TrainedClassifier(network, WORDNET_IDS, Framing(48), 0).save(Path("probe.safetensors"), spec)
    plan = plan_study(classifiers=[name], weights={name: "probe.safetensors"})
    tuned = load_classifier(run_stages(plan, "runs")[0].output).network
    fetched = load_classifier(plan.list_stage_jobs("pretrained")[0].output).network
    assert have_equal_weights(fetched.body.head, network.body.head)
    assert fetched.extract_features(images).shape[1] == 2 * tuned.extract_features(images).shape[1]


@pytest.mark.parametrize("method", ["vanilla", "linear-probe"])
def test_backbone_of_a_stored_probe_model_is_loaded(method):
    name = "timm/test_vit.r160_in1k"
    save_file(timm.create_model(name[5:], num_classes=5).state_dict(), "weights.safetensors")
    settings = {"classifiers": [name], "weights": {name: "weights.safetensors"}}
    probe_plan = plan_study(study="site", methods=["linear-probe"], **settings)
    Path("results/site/best").mkdir(parents=True)
    shutil.copy(run_stages(probe_plan, "probes")[0].output, "results/site/best")
    stored = load_classifier("results/site/best").network
    assert stored.pools_patches
    settings["weights"] = {name: "results/site/best"}
    plan = plan_study(methods=[method], training={"rate": 1e-9}, **settings)
    job = run_stages(plan, "runs" if method == "vanilla" else "probes")[0]
    actual, expected = load_classifier(job.output).network.body, stored.body
    actual.head = expected.head = nn.Identity()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_logits_setting_selects_the_datasets_classes():
    torch.save(Net(1000, 32).state_dict(), "weights.pt")
    logits = {}
    for choice, remark in (("all", "1,000 classes"), ("dataset", "dataset's classes only")):
        plan = plan_study(
            classifiers=[NAME],
            methods=["pretrained"],
            weights={NAME: "weights.pt"},
            evaluation={"logits": choice, "severities": [1], "adaptations": ["eata"]},
        )
        logits[choice] = np.load(run_stages(plan, "evaluations")[0].output)
        assert remark in next(list_network_notices(plan.config))
    network = load_classifier(plan.list_stage_jobs("pretrained")[0].output, allow=NAME).network
    images = np.load(plan.list_stage_jobs("evaluations")[0].get_input_path("sets"))["images"]
    expected = network(convert_to_tensor(images)).detach()[:, [1, 386]]
    assert np.allclose(logits["dataset"]["logits_0"], expected, atol=1e-5)
    assert set(logits["dataset"]["labels_0"]) == {0, 1}
    assert set(logits["all"]["labels_0"]) == {1, 386}


def test_study_keeps_its_checkpoint_when_the_hub_has_a_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / f"models--{RESNET.replace('/', '--')}"

    def publish_checkpoint(revision):
        """As timm fills the cache: without config.json."""
        state = timm.create_model(RESNET[5:]).state_dict()
        write_files(repository, {"refs/main": revision.encode()})
        (repository / "snapshots" / revision).mkdir(parents=True)
        save_file(state, repository / "snapshots" / revision / "model.safetensors")

    publish_checkpoint("a" * 40)
    (job,) = run_stages(plan_study(classifiers=[RESNET]), "pretrained")
    original = job.output.read_bytes()
    publish_checkpoint("b" * 40)
    assert resolve_checkpoint(Path("results/other"), RESNET).revision == "b" * 40
    shutil.rmtree(job.directory)
    (refetched,) = run_stages(plan_study(classifiers=[RESNET]), "pretrained")
    assert (refetched.address, refetched.output.read_bytes()) == (job.address, original)
    shutil.rmtree(repository)
    (job.study_directory / PINS_FILE).unlink()  # as in a study of release 0.2
    assert job.address in plan_study(classifiers=[RESNET]).index.finished
