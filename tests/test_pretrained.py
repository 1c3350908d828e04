"""Pretrained networks, on archives in the published layouts. A small network is downloaded."""

import io
import pickle
import re
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
import yaml
from PIL import Image
from torch import nn
from torchvision import transforms

from examples.network import Perceptron
from support import (
    ROOT,
    SIGNS,
    Study,
    create_dataset_files,
    create_tar,
    create_tiny_config,
    encode_image,
    needs_compiler,
    write_files,
)
from weatherproof import load_classifier
from weatherproof.analysis import adapters, imagenet_c
from weatherproof.data.decoding import decode_image
from weatherproof.data.image_set import ImageSet
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.imagenet_c import ImageNetC
from weatherproof.data.synthetic.imagenet_c import apply_corruption
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.evaluation import optimisation
from weatherproof.pipeline.plan.study import Plan
from weatherproof.runtime.engine import Engine
from weatherproof.schema.conditions import IMAGENET_C, Condition
from weatherproof.schema.framing import Framing

SMALL = "timm/test_resnet.r160_in1k"
CLASSES = {"n01443537": 1, "n02504458": 386, "n15075141": 999}
PHOTOS = draw_signs("test", 24, 64, 0).images
PRETRAINED = {"classifiers": [SMALL], "methods": ["pretrained"]}


def encode_photos(directory, dimming=0):
    named = zip(list(CLASSES) * 8, PHOTOS, strict=True)
    return {
        f"{directory}/{label}/ILSVRC2012_val_{row:08}.JPEG": encode_image(
            pixels // (1 + dimming), "JPEG"
        )
        for row, (label, pixels) in enumerate(named)
    }


NOISE = dict(
    reversed((encode_photos("gaussian_noise/1", 1) | encode_photos("gaussian_noise/5", 5)).items())
)
FOG = encode_photos("fog/1", 2) | encode_photos("fog/5", 3)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("imagenet-c")
    unpacked = {f"c/weather/{name}": content for name, content in FOG.items()}
    write_files(
        directory, {"c/noise.tar": create_tar(NOISE, "w:gz"), **unpacked, **encode_photos("val")}
    )
    study = Study(
        directory,
        **PRETRAINED,
        dataset={"kind": "imagenet-c", "path": "c", "clean": "val"},
        corruptions=["gaussian_noise", "fog"],
        evaluation={"adaptations": ["eata"], "streams": ["mixed"]},
        eata={"batch_size": 16},
        compute={"precision": "float32"},
    )
    study.run()
    return study


def test_scores_match_timm_evaluation_loop(study):
    network = timm.create_model(SMALL.removeprefix("timm/"), pretrained=True).eval()
    model_config = timm.data.resolve_model_data_config(network)
    plain = [transforms.ToTensor(), transforms.Normalize(model_config["mean"], model_config["std"])]
    framed = [transforms.Resize(256), transforms.CenterCrop(224), *plain]
    rows = (
        study.read_table("metrics")
        .query("adaptation == 'none'")
        .set_index(["corruption", "severity"])
    )
    for key, directory, files, steps in [
        (("gaussian-noise", 5), "gaussian_noise/5", NOISE, plain),
        (("fog", 1), "fog/1", FOG, plain),
        (("fog", 0), "val", encode_photos("val"), framed),
    ]:
        names = [name for name in files if name.startswith(directory)]
        images = [transforms.Compose(steps)(Image.open(io.BytesIO(files[x]))) for x in names]
        labels = torch.tensor([CLASSES[name.split("/")[-2]] for name in names])
        nll = nn.functional.cross_entropy(network(torch.stack(images)), labels).item()
        assert rows.nll[key] == pytest.approx(nll, rel=1e-4)


def test_tables_and_report_describe_pretrained_study(study):
    metrics, report = study.read_table("metrics"), (study.results / "report.html").read_text()
    mixed = metrics[metrics.stream == "mixed"]
    assert (set(mixed.severity), len(mixed), set(mixed.images)) == ({1, 5}, 4, {24})
    assert metrics.seconds.min() > 0
    assert metrics.ece.notna().all()
    errors = (
        100
        - metrics.query("adaptation == 'none' and severity > 0")
        .groupby("corruption")
        .accuracy.mean()
    )
    expected_mce = errors["fog"] / (0.67474 + 0.945) + errors["gaussian-noise"] / (
        0.69528 + 0.99452
    )
    assert study.read_table("mce").mce[0] == pytest.approx(expected_mce)
    assert all(x in report for x in ("AlexNet", "eata (mixed)", "not presented as a reproduction"))
    assert re.search("<b>(goldfish|African elephant|toilet tissue)</b> predicted as", report)
    assert not any(x in report for x in ("Table 2", "Training time", "Beside the paper"))
    assert len(list(study.results.glob("evaluations/*on-clean*"))) == 1
    assert max(x.stat().st_size for x in study.results.glob("evaluations/*/scores.npz")) < 50_000


def test_prune_requires_confirmation_for_evaluations(study):
    output = study.run("prune", eata={"batch_size": 8})
    assert "Evaluations among these: 2. They took" in output
    assert "Nothing was deleted" in output


def test_stored_network_loads_and_framing_matches_timm(study):
    (directory,) = study.results.glob("pretrained/*")
    assert [load_classifier(directory).classes[index] for index in CLASSES.values()] == list(
        CLASSES
    )
    image = Image.fromarray(PHOTOS[0]).resize((300, 211))
    reference = timm.data.create_transform(
        160, crop_pct=0.95, interpolation="bicubic", normalize=False
    )
    actual = decode_image(encode_image(image), "", Framing(160, 0.95, "bicubic"))
    assert np.array_equal(actual, reference(image).permute(1, 2, 0))


@pytest.mark.parametrize("layout", ["tar", "folder", "half unpacked"])
def test_any_layout_gives_the_same_images(layout, tmp_path, monkeypatch):
    def read_layout(name, files):
        source = ImageNetC(DatasetConfig(path=str(write_files(tmp_path / name, files))))
        condition = Condition("test", "gaussian-noise", 5)
        (contents,) = source.scan_dataset([condition])[0].values()
        source.read(source.make_settings(condition, contents, None)).take_subset(9).save(
            tmp_path / f"{name}.npz"
        )
        return contents, ImageSet.load(tmp_path / f"{name}.npz")

    monkeypatch.chdir(tmp_path)
    wrapped = {f"./ImageNet-C/{name.replace('JPEG', 'jpeg')}": x for name, x in NOISE.items()}
    files = {
        "tar": {"a.tar": create_tar(wrapped)},
        "folder": wrapped | {"gaussian_noise/5/n01/.DS_Store": b""},
    }
    files["half unpacked"] = dict([*wrapped.items()][:7]) | files["tar"]
    (contents, actual) = read_layout("a", files[layout])
    (_, expected) = read_layout("b", {"n.tar": create_tar(NOISE, "w:gz")})
    assert (contents.image_count, len(actual)) == (24, 9)
    assert np.array_equal(actual.images[:], expected.images[:])
    assert actual.classes[actual.labels].tolist() == [name[:9] for name in expected.names]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corruptions": "snow"}, "no images for test-snow-1"),
        ({"evaluation": {"severities": [2]}}, "no images for test-fog-2"),
        ({"evaluation": {"adaptations": "eata"}}, "eata needs clean images"),
        ({"dataset": {"size": 32}}, "imagenet-c is not resized"),
        ({"methods": "vanilla"}, "only pretrained can run"),
        ({"classifiers": "cnn"}, "pretrained needs timm/NAME"),
        ({"classifiers": "timm/../x"}, "is not valid"),
    ],
)
def test_invalid_settings_raise_at_planning(changes, message, tmp_path):
    dataset = {
        "kind": "imagenet-c",
        "path": str(write_files(tmp_path, FOG)),
        **changes.pop("dataset", {}),
    }
    with pytest.raises(UserError, match=message):
        Plan(
            create_tiny_config(**PRETRAINED | {"corruptions": "fog", "dataset": dataset} | changes)
        )


def test_truncated_tar_error_names_file(tmp_path):
    write_files(tmp_path, {"noise.tar": create_tar(NOISE, "w:gz")[:9000]})
    with pytest.raises(UserError, match=r"noise\.tar is not a tar, or is truncated"):
        Plan(
            create_tiny_config(**PRETRAINED, dataset={"kind": "imagenet-c", "path": str(tmp_path)})
        )


def test_only_the_archives_that_a_study_needs_are_downloaded():
    (archive,) = ImageNetC(DatasetConfig()).list_downloads(
        [Condition("test", "fog", 1), Condition("test", "snow", 2)]
    )
    assert archive.file.name == "weather.tar"


def test_mce_matches_published_values(study):
    """A network with 0.767 of AlexNet's errors has the paper's mCE."""
    alexnet = imagenet_c.read_alexnet_errors()
    assert alexnet.groupby("corruption").mean()[
        ["gaussian-noise", "fog"]
    ].tolist() == pytest.approx([88.6428, 81.9324])
    rows = (100 - 0.767 * alexnet[list(IMAGENET_C[:15])]).rename("accuracy").reset_index()
    rows = rows.assign(
        variant="R", adaptation="none", seed=0, images=50_000, classifier=imagenet_c.NETWORK
    ).assign(way="none", way_label="none")
    assert imagenet_c.compare_with_paper(rows).difference.tolist() == pytest.approx([0], abs=1e-9)
    assert imagenet_c.compare_with_paper(rows[1:]).empty
    assert imagenet_c.compare_with_paper(rows.assign(images=5000)).empty
    table = study.read_table("adapters").assign(change=[0, 2.04])
    assert ["2.0 points higher" in warning for warning in adapters.describe_regressions(table)] == [
        True
    ]


def build_cifar_files():
    def pickle_batch(part):
        planes = SIGNS.images[part].transpose(0, 3, 1, 2).reshape(-1, 3072)
        return pickle.dumps({b"data": planes, b"labels": (SIGNS.labels[part] % 10).tolist()}, 2)

    def encode_npy(array):
        np.save(stream := io.BytesIO(), array)
        return stream.getvalue()

    clean = {
        f"cifar-10-batches-py/data_batch_{n + 1}": pickle_batch(slice(n, None, 5)) for n in range(5)
    }
    clean["cifar-10-batches-py/test_batch"] = pickle_batch(slice(None, None, -2))
    fog = np.concatenate([SIGNS.images[::-2] // level for level in range(1, 6)])
    labels = np.tile(SIGNS.labels[::-2] % 10, 5).astype(np.uint8)
    corrupted = {"CIFAR-10-C/fog.npy": encode_npy(fog), "CIFAR-10-C/labels.npy": encode_npy(labels)}
    return {
        "cifar/CIFAR-10-C.tar": create_tar(corrupted),
        "cifar/c.tar.gz": create_tar(clean, "w:gz"),
    }


def test_cifar_trains_and_takes_a_users_adapter(tmp_path):
    adapter_name = "examples.adapter:Centring"
    evaluation = {"adaptations": [adapter_name], "severities": [1, 4]}
    dataset = {"kind": "cifar-10-c", "path": "cifar"}
    study = Study(
        write_files(tmp_path, build_cifar_files()),
        dataset=dataset,
        corruptions="fog",
        evaluation=evaluation,
    )
    study.run_in_process(custom={adapter_name: {"batch_size": 8, "memory": 0.5}})
    (test,), (fog,) = (
        study.results.glob(f"data/test-{x}/images.npz") for x in ("?" * 12, "fog-4-*")
    )
    assert np.array_equal(np.load(test)["images"], SIGNS.images[::-2])
    assert np.array_equal(np.load(fog)["images"], SIGNS.images[::-2] // 4)
    assert np.array_equal(np.load(fog)["labels"], np.load(test)["labels"])
    metrics = study.read_table("metrics").set_index(["adaptation", "severity"])
    assert metrics.nll["none", 0] == metrics.nll["none", 1] != metrics.nll[adapter_name, 1]


def test_pickle_with_other_objects_raises(tmp_path):
    write_files(tmp_path, {"test_batch": b"cos\nsystem\n(S'true'\ntR."})
    with pytest.raises(UserError, match=r"forbidden global os\.system"):
        create_tiny_config(
            dataset={"kind": "cifar-10-c", "path": str(tmp_path)}, corruptions="fog"
        ).source.scan_dataset([Condition("test")])


def test_custom_class_loads_weights_file(tmp_path):
    name, files = "examples.network:Perceptron", create_dataset_files()
    write_files(
        tmp_path / "images", {x.removeprefix("test/"): y for x, y in files.items() if "test/" in x}
    )
    torch.save((network := Perceptron(3, 32).eval()).state_dict(), tmp_path / "w.pt")
    settings = {"classifiers": [name], "methods": ["pretrained"], "weights": {name: "w.pt"}}
    study = Study(tmp_path, dataset={"kind": "folder", "path": "images"}, **settings)
    changes = {"compute": {"precision": "float32"}, "evaluation": {"severities": 1}}
    study.run_in_process("evaluations", **changes)
    (clean,) = study.results.glob("data/test-????????????")
    (scores,) = study.results.glob("evaluations/*clean*")
    expected = network(convert_to_tensor(ImageSet.load(clean / "images.npz").images)).detach()
    assert np.allclose(np.load(scores / "scores.npz")["logits_0"], expected, atol=1e-5)
    torch.save({key: x + 1 for key, x in network.state_dict().items()}, tmp_path / "w.pt")
    # A process hashes each file once, so plan in a new one.
    assert "fetch_pretrained" in study.list_planned_jobs(**changes)


@pytest.mark.parametrize("name", ["gaussian-noise", "impulse-noise", "frost"])
def test_synthetic_corruption_is_independent_of_other_images(name):
    condition = Condition("test", name, 3)
    whole = apply_corruption(SIGNS, condition).images[:]
    part = apply_corruption(SIGNS[5:7], condition).images[:]
    assert np.array_equal(whole[5:7], part)
    assert np.abs(whole.astype(int) - SIGNS.images).mean() > 3


def test_snow_uses_backend_of_other_corruptions():
    def get_backends(*corruptions):
        synthetic = Plan(create_tiny_config(corruptions=list(corruptions))).conditions.synthesised
        return {condition.corruption: backend.name[:5] for condition, backend in synthetic.items()}

    assert get_backends("snow", "rain") == {"snow": "weath", "rain": "weath"}
    assert get_backends("snow", "rain", "fog") == {"snow": "image", "rain": "weath", "fog": "image"}


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "test_resnet", "test_vit"])
def test_optimisation_preserves_outputs_and_gradients(name):
    torch.manual_seed(0)
    network, images = timm.create_model(name, num_classes=5), torch.rand(3, 3, 160, 160)
    network(images)  # moves its statistics
    network.eval().requires_grad_(False)
    tuned = optimisation.optimise_for_inference(deepcopy(network), images, Engine())
    assert torch.allclose(tuned(images), network(images), atol=1e-4)
    optimisation.convert_to_bfloat16(lowered := deepcopy(network))
    with torch.autocast("cpu", torch.bfloat16):
        logits, expected = lowered(images.requires_grad_()), network(images)
    actual, reference = (
        torch.autograd.grad(y[:, 0].sum(), images)[0].flatten() for y in (logits, expected)
    )
    assert torch.cosine_similarity(actual, reference, 0) > 0.9


def test_convolution_with_second_consumer_is_not_folded():
    class Forked(nn.Sequential):
        def forward(self, images):
            features = self[0](images)
            return (features + self[1](features)).mean((2, 3))

    network, images = Forked(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)), torch.rand(3, 3, 8, 8)
    network(images)
    assert torch.allclose(
        optimisation.optimise_for_inference(network.eval(), images, Engine())(images),
        network(images),
    )


def test_imagenet_c_study_plans(tmp_path):
    study = Study(tmp_path)
    study.settings = yaml.safe_load((ROOT / "studies/imagenet-c.yaml").read_text())
    plan = study.list_planned_jobs("--profile", "slurm", classifiers=[SMALL])
    assert (plan["prepare"].total(), plan["search_prior"].total()) == (95, 4)
    assert plan["fetch_pretrained"].total() == 1


@needs_compiler
def test_compiled_network_gives_same_logits(monkeypatch):
    monkeypatch.setattr(optimisation, "CACHED_PIXELS", 4 * 32**2)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    network(images := convert_to_tensor(SIGNS.images[:10]))
    tuned = optimisation.optimise_for_inference(network.eval(), images[:3], Engine(compiled=True))
    assert tuned.network.shape == (4, 3, 32, 32)
    assert torch.allclose(tuned(images), network(images), atol=1e-4)


def plan_adapter(name, classifier="cnn-bn", dataset=None, **options):
    """Return the options and the batch size of an adapter's first job."""
    dataset = dataset or {"size": 160}
    weights = {classifier: __file__} if "/" in classifier else {}  # planning only hashes it
    settings = {"classifiers": [classifier], "weights": weights, name: options}
    plan = Plan(create_tiny_config(**settings, dataset=dataset, evaluation={"adaptations": [name]}))
    job = next(job for job in plan.list_stage_jobs("evaluations") if job.settings.adaptation)
    return job.settings.adaptation.options, job.settings.stream.batch_size


@pytest.mark.parametrize(
    ("name", "classifier", "batch_size", "expected"),
    [
        ("tent", SMALL, 64, 2.5e-4),
        ("eata", SMALL, 16, 1.25e-4),
        ("tent", SMALL, 1, 2.5e-4 / 32),
        ("sar", SMALL, 1, 2.5e-4 / 16),
        ("tent", "timm/test_vit.r160_in1k", 64, 1e-3),
        ("sar", "timm/test_vit.r160_in1k", 16, 2.5e-4),
        ("roid", "timm/test_vit.r160_in1k", 64, 2.5e-4),
        ("tent", "timm/test_convnext.r160_in1k", 64, 2.5e-4),  # layer norm, but no attention
    ],
)
def test_default_learning_rate_is_the_authors(name, classifier, batch_size, expected):
    options, _ = plan_adapter(name, classifier, batch_size=batch_size)
    assert options["rate"] == pytest.approx(expected)


def test_cifar_100_has_the_published_batch_size_and_beta():
    options, batch_size = plan_adapter("eata", dataset={"kind": "cifar-100-c"})
    assert (batch_size, options["beta"], options["similarity"]) == (200, 1, 0.1)
    options, _ = plan_adapter("eata", dataset={"size": 32})
    assert (options["beta"], options["similarity"]) == (None, None)
    options, batch_size = plan_adapter("roid", dataset={"size": 32})
    assert (batch_size, options) == (64, {"optimiser": "adam", "rate": 1e-3})
