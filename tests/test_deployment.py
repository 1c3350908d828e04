"""Labelling files with a model, and its ONNX file."""

import csv
import io
import json
import re

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from support import ROOT, SIGNS, encode_image, write_files
from weatherproof import cli, predict
from weatherproof.data.decoding import decode_image
from weatherproof.data.tensors import convert_to_tensor
from weatherproof.errors import UserError
from weatherproof.models.weights import TrainedClassifier, load_classifier
from weatherproof.registry import build_component
from weatherproof.registry.entries import Classifier
from weatherproof.schema.framing import Framing
from weatherproof.schema.spec import Spec

CLASSES = ["007", 'say "stop"', "café"]
NETWORKS = {
    "cnn-bn": ({"width": 4, "hidden": 8}, Framing(32, pad=True)),
    "timm/test_resnet.r160_in1k": ({}, Framing(48, 0.95, "bicubic")),
    "timm/test_vit.r160_in1k": ({}, Framing(64, 0.9, "bicubic")),  # and it takes only 160 pixels
}


def save_model(directory, name="cnn-bn"):
    torch.manual_seed(0)
    spec, framing = Spec(name=name, options=NETWORKS[name][0]), NETWORKS[name][1]
    network = build_component(Classifier, spec, classes=3, size=framing.size)
    for _ in range(10):  # update the running statistics
        network(convert_to_tensor(SIGNS.images[:8]))
    TrainedClassifier(network, CLASSES, framing, 0).save(directory / "weights.safetensors", spec)
    return directory


def predict_reference(model, file):
    trained = load_classifier(model)
    pixels = decode_image(file.read_bytes(), file.name, trained.framing)
    probabilities = trained.network(convert_to_tensor(np.stack([pixels]))).softmax(1)[0].detach()
    return CLASSES[probabilities.argmax()], float(probabilities.max())


@pytest.fixture
def photos(tmp_path):
    exif, signs = Image.Exif(), [Image.fromarray(sign) for sign in SIGNS.images[:4]]
    exif[0x0112] = 6
    signs[3].putalpha(100)
    files = {
        "2.png": encode_image(signs[0].resize((20, 31))),
        "10.jfif": encode_image(signs[1].resize((301, 170)), "JPEG", exif=exif),
        "deep/grey.png": encode_image(signs[2].convert("L")),
        "deep/veiled.png": encode_image(signs[3]),
    }
    return [write_files(tmp_path / "photos", files) / name for name in files]


@pytest.mark.parametrize("name", NETWORKS)
def test_predict_and_documented_onnx_example_match_network(
    name, photos, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    model, docs = save_model(tmp_path / "best", name), {}
    cli.main(["predict", "best", str(photos[0].parent)])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    cli.main(["export", "best", "model.onnx"])
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1], docs)
    for file, row in zip(photos, rows, strict=True):
        label, confidence = predict_reference(model, file)
        assert (row["file"], row["class"], docs["label"](file)[0]) == (str(file), label, label)
        assert float(row["confidence"]) == pytest.approx(100 * confidence, abs=0.01)
        assert docs["label"](file)[1] == pytest.approx(confidence, abs=0.002)
    assert json.loads(docs["session"].get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    assert len(docs["session"].run(["class"], {"images": SIGNS.images[:5]})[0]) == 5
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    onnx.checker.check_model("model.onnx")


def test_directory_of_several_models_lists_them(tmp_path):
    for site in ("fog", "night"):
        save_model(tmp_path / "best" / site)
    for directory in (tmp_path, tmp_path / "best"):
        with pytest.raises(UserError, match=r"best/fog, .*best/night"):
            load_classifier(directory)


def test_predict_reports_unreadable_and_skipped_files(photos, tmp_path, capsys):
    directory = write_files(photos[0].parent, {"3.png": b"cut", "notes.txt": b"", ".DS_Store": b""})
    (directory / "4.png").symlink_to("gone")
    command = ["predict", str(save_model(tmp_path)), str(directory)]
    with pytest.raises(SystemExit, match="2 of 6 files could not be read"):
        cli.main(command)
    out, stderr = capsys.readouterr()
    labelled = [bool(row["class"]) for row in csv.DictReader(io.StringIO(out))]
    assert labelled == [True, False, False, True, True, True]
    assert re.findall(r"photos/([\w.]+)", stderr) == ["notes.txt", "3.png", "4.png"]
    with pytest.raises(SystemExit, match="every image must be readable"):
        cli.main([*command, "--adapt"])


def test_predict_streams_its_output(tmp_path):
    files = {f"{number}.png": encode_image(SIGNS.images[0]) for number in range(2000)}
    directory = write_files(tmp_path / "photos", files)

    predictions = predict(save_model(tmp_path), directory)
    assert next(predictions).label in CLASSES
    (directory / "1999.png").unlink()
    assert [x.label is None for x in predictions] == [False] * 1998 + [True]
