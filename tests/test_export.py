"""ONNX files: complete, plain and int8. Loading weights into plain timm."""

import json
import os
import re
import signal
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from test_deployment import CLASSES, save_model
from torch import nn

from support import ROOT, SIGNS, encode_image, write_files
from weatherproof import cli, export
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.deployment import quantisation
from weatherproof.deployment.export import describe_preprocessing
from weatherproof.deployment.export_graphs import create_framing_session
from weatherproof.deployment.output_file import claim_output
from weatherproof.errors import UserError
from weatherproof.models.pretrained import Timm
from weatherproof.models.weights import TrainedClassifier
from weatherproof.schema.framing import Framing
from weatherproof.schema.spec import Spec

IMAGES = convert_to_tensor(SIGNS.images)


def run_documented_example(keyword):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)
    exec(next(example for example in examples if keyword in example), namespace := {})
    return namespace


def run_onnx(file, output, images):
    return onnxruntime.InferenceSession(file).run([output], {"images": images})[0]


FITS = [{}, {"pad": True}, {"crop": 1.0}, {"crop": 0.875}, {"crop": 1.15}]
FITS += [{"crop": 0.875, "crop_mode": "squash"}, {"crop": 1.15, "crop_mode": "center"}]
FITS += [{"crop": 0.9, "crop_mode": "border", "fill": (124, 116, 104)}]


@given(
    st.tuples(st.integers(1, 120), st.integers(1, 120)),
    st.sampled_from(FITS),
    st.sampled_from(["bilinear", "bicubic"]),
)
def test_onnx_framing_matches_pillow(shape, fit, interpolation):
    framing, image = Framing(17, interpolation=interpolation, **fit), SIGNS.images[0]
    image, session = Image.fromarray(image).resize(shape), create_framing_session(framing)
    (actual,) = session.run(None, {"images": np.stack([image])})
    assert (
        np.abs(actual - convert_to_tensor(np.stack([framing.apply(image)])).numpy()).max()
        < 1.5 / 255
    )


class CustomNetwork(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.names = nn.Linear(3, 3)
        self.transform = forward  # the file has a value called `names` too

    def forward(self, images):
        return self.names(self.transform(images.mean([2, 3])))


def export_network(forward, file):
    torch.manual_seed(0)
    return export(TrainedClassifier(CustomNetwork(forward).eval(), CLASSES, Framing(16), 0), file)


def test_fixed_batch_size_exports_with_batch_size_one(tmp_path):
    export_network(lambda x: torch.stack([x[row] for row in range(len(x))]), tmp_path / "a.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()[0].shape[0] == 1


@pytest.mark.parametrize(
    ("forward", "message"),
    [(lambda x: x + torch.rand_like(x), "differ"), (lambda x: x if x.sum() > 1 else -x, "cannot")],
)
def test_failed_export_preserves_existing_file(forward, message, tmp_path):
    (tmp_path / "a.onnx").write_text("earlier")
    with pytest.raises(UserError, match=message):
        export_network(forward, tmp_path / "a.onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_export_reports_missing_dependency_and_wrong_suffix(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"must end in \.onnx"):
        cli.main(["export", "a.onnx", str(save_model(tmp_path) / "weights.safetensors")])
    (tmp_path / "a.onnx").touch()
    with pytest.raises(SystemExit, match="is an export, which onnxruntime runs"):
        cli.main(["predict", str(tmp_path / "a.onnx"), str(tmp_path)])
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SystemExit, match=r"needs onnxscript\. Run: pip install"):
        cli.main(["export", str(tmp_path), "a.onnx"])


def test_killed_export_leaves_no_partial_file(tmp_path, monkeypatch):
    (tmp_path / ".partial-0123abcd.onnx").write_text("left by SIGKILL")
    (tmp_path / ".partial-notes.onnx").write_text("the user's")
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        export_network(lambda x: x, tmp_path / "a.onnx")
    assert [file.name for file in tmp_path.iterdir()] == [".partial-notes.onnx"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_partial_file_of_running_export_is_preserved(tmp_path):
    with claim_output(tmp_path / "a.onnx"):
        (partial_file := tmp_path / ".partial-0123abcd.onnx").touch()
        with claim_output(tmp_path / "b.onnx"):
            assert partial_file.exists()


def build_transformer(size, input_size, pools_patches):
    torch.manual_seed(0)
    network = Timm("timm/test_vit.r160_in1k", 3, size, input_size, pools_patches).eval()
    nn.init.normal_(network.body.head.weight)
    return network


def test_opencv_runs_plain_transformer_with_temperature(tmp_path, monkeypatch):
    pytest.importorskip("cv2")
    monkeypatch.chdir(tmp_path)
    network = build_transformer(32, 48, pools_patches=True)
    network.body.blocks = network.body.blocks[:1]
    trained = TrainedClassifier(network, CLASSES, Framing(32, 1.0, "bicubic"), 0, temperature=3)
    result = export(trained, "plain.onnx", plain=True)
    image = Image.fromarray(SIGNS.images[0]).resize((50, 70))
    image.save("image.png")
    expected = network(convert_to_tensor(np.stack([trained.framing.apply(image)]))) / 3
    actual = run_documented_example("cv2")["compute_logits"]("image.png", 32)
    assert actual == pytest.approx(expected[0].detach().numpy(), abs=1e-3)
    metadata = {entry.key: entry.value for entry in onnx.load("plain.onnx").metadata_props}
    assert metadata["preprocessing"] in str(result) and json.loads(metadata["classes"]) == CLASSES


def test_opencv_runs_convolution_of_constant(tmp_path):
    """EdgeNeXt's position embedding is one."""
    cv2, convolution = pytest.importorskip("cv2"), nn.Conv2d(64, 3, 1)
    network = nn.Sequential(nn.Identity(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    network[0].convolution, constant = convolution, torch.rand(1, 64, 32, 32)
    network[0].forward = lambda images: images + convolution(constant.sin())
    export(TrainedClassifier(network, CLASSES, Framing(32), 0), tmp_path / "a.onnx", plain=True)
    loaded = cv2.dnn.readNetFromONNX(str(tmp_path / "a.onnx"))
    loaded.setInput(IMAGES[:1].numpy())
    assert loaded.forward() == pytest.approx(network(IMAGES[:1]).detach().numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("fit", "expected"),
    [
        ({}, "it to 32 x 32 (bilinear, antialiased), and"),
        ({"crop": 0.8}, "shorter side to 40 (bilinear, antialiased), crop the central 32 x 32"),
        ({"crop": 0.8, "crop_mode": "squash"}, "it to 40 x 40 (bilinear, antialiased), crop the"),
        ({"pad": True}, "longer side to 32 (bilinear, antialiased), centre it on 32 x 32"),
    ],
)
def test_preprocessing_description(fit, expected):
    assert expected in describe_preprocessing(Framing(32, **fit))


class Outlier(nn.Module):
    """Adds a channel whose range makes int8 round all the others to zero."""

    def forward(self, features):
        return nn.functional.pad(features, (0, 1), value=1e5)


def build_convnet(has_outlier=False):
    torch.manual_seed(0)
    body = nn.Sequential(
        *(nn.Conv2d(3, 48, 3, 2), nn.ReLU(), nn.Conv2d(48, 32, 3, 2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 64), nn.GELU()),
        *([Outlier()] if has_outlier else []),
        nn.Linear(64 + has_outlier, 64),
    )
    with torch.no_grad():
        body[-1].weight[:, 64:] = 0
        features = body(IMAGES)
        head = nn.Linear(64, 3)
        directions = torch.linalg.svd(features - features.mean(0)).Vh[:3]
        head.weight.copy_(directions * 2 / (features @ directions[0]).std())
        head.bias.copy_(-head.weight @ features.mean(0))
    return TrainedClassifier(body.append(head).eval(), CLASSES, Framing(32), 0, temperature=2)


@pytest.fixture
def signs(tmp_path):
    files = {f"{index}.png": encode_image(image) for index, image in enumerate(SIGNS.images)}
    return write_files(tmp_path / "signs", files | {"broken.png": b"cut"})


@pytest.mark.parametrize(("has_outlier", "has_images"), [(0, 1), (1, 1), (0, 0)])
def test_int8_matches_calibrated_probabilities(has_outlier, has_images, signs, tmp_path, caplog):
    trained, file = build_convnet(has_outlier), tmp_path / "a.onnx"
    result = export(trained, file, int8=True, images=signs if has_images else None)
    expected = (trained.network(IMAGES) / 2).softmax(1).detach().numpy()
    assert np.abs(run_onnx(file, "probabilities", SIGNS.images) - expected).mean() < 0.02
    assert result.byte_count < 2 * sum(x.numel() for x in trained.network.parameters())
    assert result.quantisation.integer_layer_count == has_images * (4 - has_outlier)
    assert result.quantisation.image_count == has_images * len(IMAGES) // 2
    assert ("broken.png" in caplog.text) == has_images


def test_sensitive_weights_stay_float_or_int8_is_refused(signs, tmp_path, monkeypatch):
    trained = build_convnet()
    with torch.no_grad():  # a weight that never acts, but makes int8 round the others to zero
        trained.network[2].bias[0], trained.network[6].weight[:, 0] = -100, 1e4
        trained.network[-1].bias -= trained.network(IMAGES).mean(0)
    result = export(trained, tmp_path / "float.onnx", int8=True, images=signs).quantisation
    assert result.distance < 2.5 and result.integer_layer_count < result.layer_count
    monkeypatch.setattr(quantisation, "_find_sensitive_weights", lambda *_: set())
    with pytest.raises(UserError, match="int8 changes this model too much"):
        export(trained, tmp_path / "a.onnx", int8=True, images=signs)
    with pytest.raises(UserError, match="at least 20 readable images, and got 1"):
        export(trained, tmp_path / "a.onnx", int8=True, images=signs / "0.png")
    assert not (tmp_path / "a.onnx").exists()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_resnet.r160_in1k", {}),
        ("test_resnet.r160_in1k", {"input_size": 48}),
        ("test_vit.r160_in1k", {}),
        ("test_vit.r160_in1k", {"input_size": 32, "pools_patches": True}),
    ],
)
def test_documented_timm_recipe_gives_equal_logits(name, options, tmp_path):
    network = Timm(f"timm/{name}", 3, 32, **options).eval()
    spec, file = Spec(name=network.name, options=options), tmp_path / "weights.safetensors"
    TrainedClassifier(network, CLASSES, Framing(32), 0).save(file, spec)
    model, prepare_input = run_documented_example("timm.create_model")["load_timm"](file)
    torch.testing.assert_close(model(prepare_input(IMAGES[:2])), network(IMAGES[:2]))
