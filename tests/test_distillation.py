"""Distilling a teacher into a small timm network."""

import numpy as np
import pytest
import torch
from torch import nn

from support import encode_image, write_files
from weatherproof import cli, distil, load_classifier, monitor, predict
from weatherproof.deployment.distillation import _balance_domains, _list_domains
from weatherproof.errors import UserError
from weatherproof.models.pretrained import load_from_hub
from weatherproof.models.weights import TrainedClassifier
from weatherproof.schema.framing import Framing

STUDENT = "timm/test_resnet.r160_in1k"
COLOURS = ["red", "green", "blue"]


def write_images(directory, count, seed):
    """Write noise in which channel `index % 3` is the brightest."""
    pixels = np.random.default_rng(seed).integers(60, 70, (count, 32, 32, 3), np.uint8)
    for index, image in enumerate(pixels):
        image[..., index % 3] += 120
    return write_files(directory, {f"{i}.png": encode_image(x) for i, x in enumerate(pixels)})


def build_teacher():
    """Its logit is 6 higher for the brightest channel, which the temperature reduces to 2."""
    head = nn.Linear(3, 3, bias=False)
    head.weight.data = torch.eye(3) * 6 * 255 / 120
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).eval()
    return TrainedClassifier(network, COLOURS, Framing(32, pad=True), 0, temperature=3)


def test_student_reproduces_calibrated_teacher(tmp_path, caplog):
    source, site = write_images(tmp_path / "source", 60, 0), write_images(tmp_path / "site", 30, 1)
    (source / "5.png").write_bytes(b"cut")  # skipping it must not shift the others' targets
    output = tmp_path / "student"
    result = distil(build_teacher(), [source, site], output, student=STUDENT, size=32, epochs=2)
    assert result.agreement == {str(source): (100, 5), str(site): (100, 3)}
    assert "5.png" in caplog.text and "its teacher only 9." in caplog.text

    predictions = list(predict(output, write_images(tmp_path / "new", 30, 2)))
    assert [label for _, label, _ in predictions] == 10 * COLOURS
    expected_confidence = 100 * np.exp(2) / (np.exp(2) + 2)
    assert np.mean([x for *_, x in predictions]) == pytest.approx(expected_confidence, abs=6)
    student, pretrained = load_classifier(output), load_from_hub(STUDENT, None, 32)[0]
    assert student.framing == Framing(32, pad=True)
    assert not monitor(output, site).shifted
    for key, is_frozen in [("conv1", True), ("running_mean", True), ("layer4.0.conv2", False)]:
        name = next(name for name in pretrained.state_dict() if key in name)
        before, after = (network.state_dict()[name] for network in (pretrained, student.network))
        assert torch.equal(before, after) == is_frozen

    with pytest.raises(SystemExit, match=r"weights\.safetensors exists"):
        cli.main(["distil", str(output), str(site), "--output", str(output)])


def test_domains_are_disjoint_and_balanced(tmp_path):
    site = write_images(tmp_path / "site", 20, 0)
    write_images(tmp_path / "source", 4, 0)
    domains = _list_domains([tmp_path, site, site / "0.png", site / "1.png"])
    counts = {name: len(files) for name, files in domains.items()}
    assert counts == {str(tmp_path): 4, str(site): 18, "single files": 2}
    rows = _balance_domains([np.arange(9), np.array([9, 10, 11, 12]), np.array([13])])
    assert np.bincount(rows).tolist() == [1] * 9 + [2] * 4 + [3]


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (3, {}, "at least 20 images, and got 3"),
        (20, {"student": "timm/no_such_network"}, "student: timm .* has no network"),
        (20, {"epochs": 0}, "epochs >= 1"),
    ],
)
def test_invalid_request_writes_nothing(count, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        distil(build_teacher(), write_images(tmp_path, count, 0), tmp_path / "student", **options)
    assert not (tmp_path / "student").exists()
