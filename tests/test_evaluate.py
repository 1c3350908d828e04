"""Scoring a finished model on labelled files, and abstention."""

import csv
import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from statsmodels.stats.proportion import proportion_confint
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.functional.classification import multiclass_calibration_error
from torchvision.datasets import ImageFolder

from support import encode_image, write_files
from weatherproof import cli, evaluate, load_classifier, predict
from weatherproof.analysis.best_model import copy_with_temperature
from weatherproof.errors import UserError
from weatherproof.evaluation.abstention import RiskCoverage
from weatherproof.models.cnn import Cnn
from weatherproof.models.weights import TrainedClassifier
from weatherproof.schema.framing import Framing
from weatherproof.schema.spec import Spec

CLASSES = ["007", "=red, or not", "雪 é"]
COLOURS = np.random.default_rng(0).integers(0, 256, (30, 3))
LABELS = np.where(np.arange(30) % 5, COLOURS.argmax(1), COLOURS.argmin(1))  # 6 are errors


class ColourNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(8.0))

    def forward(self, images):
        return self.gain * images.mean([2, 3])


MODEL = TrainedClassifier(ColourNetwork(), CLASSES, Framing(16), 0, temperature=2)
PROBABILITIES = torch.tensor(8 * COLOURS / 255 / 2).softmax(1)


def write_images(directory, name_format):
    """Return the name of each image of `COLOURS` within `directory`."""
    names = [name_format.format(CLASSES[label], row) for row, label in enumerate(LABELS)]
    images = (encode_image(Image.new("RGB", (20, 16), tuple(x))) for x in COLOURS.tolist())
    write_files(directory, dict(zip(names, images, strict=True)))
    return names


def write_table(path, names, heading="label", **options):
    labels = ("7" if label == 0 else CLASSES[label] for label in LABELS)  # as Excel saves 007
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **options).writerows([["file", heading], *zip(names, labels, strict=True)])
    return path


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_scores_match_independent_libraries(tmp_path):
    write_images(tmp_path / "site", "{}/{}.png")
    result, labels = evaluate(MODEL, "site"), torch.tensor(LABELS)
    assert (result.images, result.accuracy) == (30, pytest.approx(80))
    interval = proportion_confint(24, 30, method="wilson")
    assert result.accuracy_interval == pytest.approx([100 * bound for bound in interval])
    ece = multiclass_calibration_error(PROBABILITIES.float(), labels, 3, 15)
    assert result.ece == pytest.approx(100 * float(ece), abs=1e-3)
    assert result.nll == pytest.approx(nn.NLLLoss()(PROBABILITIES.log(), labels).item(), abs=1e-5)
    recalls = [100 * np.mean(COLOURS.argmax(1)[label == LABELS] == label) for label in range(3)]
    assert {x.name: x.recall for x in result.classes} == pytest.approx(
        dict(zip(CLASSES, recalls, strict=True))
    )


def test_every_layout_gives_the_same_scores(tmp_path):
    write_images(tmp_path / "dataset/test-fog", "{}/{}.png")
    write_images(tmp_path / "dataset/train", "{}/other{}.png")
    write_images(tmp_path / "nested/wrapper", "{0}/day{1}/{1}.png")
    names = write_images(tmp_path / "flat", "images/{1}.png")
    write_table(tmp_path / "flat/labels.csv", names, delimiter=";")
    write_table(tmp_path / "species.csv", [f"C:\\flat\\{name}" for name in names], "species")
    (tmp_path / "elsewhere").mkdir()
    write_table(tmp_path / "elsewhere/a.csv", [f"flat/{name}" for name in names])
    archives = [shutil.make_archive("fog", kind, "dataset/test-fog") for kind in ("zip", "tar")]
    cases = [(x, {}) for x in ("nested", "flat", "flat/labels.csv", "elsewhere/a.csv", *archives)]
    cases += [("dataset", {"split": "test-fog"}), ("species.csv", {"label_column": "species"})]
    expected = evaluate(MODEL, "dataset/test-fog")
    for path, options in cases:
        result = evaluate(MODEL, path, **options)
        assert (result.classes, result.ece) == (expected.classes, pytest.approx(expected.ece)), path
    assert evaluate(MODEL, "dataset/test-fog/雪 é").classes == expected.classes[2:]


def test_a_set_directory_takes_the_labels_of_the_table_beside_it(tmp_path):
    names = write_images(tmp_path / "dataset", "Test/{1}.png")
    write_table(tmp_path / "dataset/Test.csv", names)
    write_images(tmp_path / "dataset/train", "{}/other{}.png")
    result = evaluate(MODEL, "dataset/Test")
    assert (result.images, result.accuracy) == (30, pytest.approx(80))
    with pytest.raises(UserError, match="sets test, train, but not val"):
        evaluate(MODEL, "dataset", split="val")


def test_a_compressed_tar_leaves_no_file_in_the_working_directory(tmp_path):
    write_images(tmp_path / "site", "{}/{}.png")
    archive = shutil.make_archive("site", "gztar", "site")
    assert evaluate(MODEL, archive).accuracy == pytest.approx(80)
    assert len(list(predict(MODEL, archive))) == 30
    assert {path.name for path in tmp_path.iterdir()} == {"site", "site.tar.gz"}


def test_concatenated_tables_are_read_whole_or_rejected(tmp_path):
    names = write_images(tmp_path, "images/{1}.png")
    lines = write_table(tmp_path / "labels.csv", names).read_bytes().splitlines(keepends=True)
    (tmp_path / "labels.csv").write_bytes(b"".join([*lines[:10], lines[0], *lines[10:]]))
    assert evaluate(MODEL, "labels.csv").images == 30
    (tmp_path / "labels.csv").write_bytes(b"".join(lines[:10]) + b"images/29.png;007")
    with pytest.raises(UserError, match="line 11 has another delimiter"):
        evaluate(MODEL, "labels.csv")


def test_arguments_of_the_wrong_type_are_named():
    with pytest.raises(UserError, match=r"load_classifier returns.*Got ColourNetwork"):
        predict(MODEL.network, ".")
    with pytest.raises(UserError, match=r"Expected the paths of images.*got Tensor"):
        predict(MODEL, torch.zeros(2, 3, 16, 16))


@pytest.mark.parametrize(
    ("data", "option", "message"),
    [
        ("images", "batch_size", "With a path, .* no batch_size=. Its options are split, file_"),
        ([(torch.rand(3, 8, 8), 0)], "split", "With a torch dataset, .* no split=.* batch_size, "),
    ],
)
def test_option_for_the_other_kind_of_data_is_named(data, option, message):
    with pytest.raises(UserError, match=message):
        evaluate("weights.safetensors", data, **{option: 1})


def test_a_torch_dataset_gives_the_scores_of_its_directory(tmp_path, caplog):
    write_images(tmp_path / "site", "{}/{}.png")
    shutil.rmtree("site/007")  # so that ImageFolder's indices are not the model's
    dataset = ImageFolder("site", lambda image: image.resize((16, 16)))
    result, expected = evaluate(MODEL, dataset), evaluate(MODEL, "site")
    assert (result.classes, result.nll) == (expected.classes, pytest.approx(expected.nll))
    evaluate(MODEL.network, dataset)
    assert "names 2 classes, and the network has 3 logits" in caplog.text
    pixels = torch.tensor(COLOURS / 255).float()[:, :, None, None].expand(-1, -1, 16, 16)
    for model in (MODEL, MODEL.network):
        assert evaluate(model, TensorDataset(pixels, torch.tensor(LABELS))).accuracy == 80


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["007/1.png", "snow/2.png"], "no class 'snow'"),
        (["1.png", "2.png"], "site has no labels: its images are all in site/"),
        (["train/007/1.png", "test/007/2.png"], "sets test, train. Name one of them with --split"),
        (["007/1.png", "雪 é/damaged.png"], "damaged.png is damaged"),
    ],
)
def test_unusable_directories_are_refused(files, message, tmp_path):
    image = encode_image(Image.new("RGB", (8, 8)))
    write_files(tmp_path / "site", {x: b"" if "damaged" in x else image for x in files})
    with pytest.raises(UserError, match=message):
        evaluate(MODEL, "site")


def test_images_without_a_label_are_reported(tmp_path, caplog):
    names = write_images(tmp_path / "site", "{}/{}.png")
    shutil.copy(tmp_path / "site" / names[0], "site/loose.png")
    assert evaluate(MODEL, "site").images == 30
    assert "1 image without a label: site/loose.png" in caplog.text


def test_predict_abstains_at_the_threshold_that_evaluate_gives(tmp_path):
    names = write_images(tmp_path / "site", "{}/{}.png")
    threshold = evaluate(MODEL, "site", target_error=20).threshold
    table = write_table(tmp_path / "site/all.csv", names)
    predictions = list(predict(MODEL, table, threshold.min_confidence))
    expected = 100 * PROBABILITIES.amax(1).numpy()
    assert [x.confidence for x in predictions] == pytest.approx(expected, abs=0.006)
    pairs = zip(predictions, LABELS, strict=True)
    errors = [x.label != CLASSES[label] for x, label in pairs if x.label]
    assert 0 < len(errors) < 30
    assert (100 * len(errors) / 30, 100 * np.mean(errors)) == pytest.approx(
        (threshold.coverage, threshold.error)
    )
    assert list(predict(MODEL, table, 0.57)) == list(predict(MODEL, table, 57))


@given(st.lists(st.tuples(st.integers(1, 20), st.booleans()), min_size=1), st.integers(1, 60))
def test_threshold_is_the_lowest_that_a_plain_search_accepts(predictions, target_error):
    confidence, correct = map(np.array, zip(*predictions, strict=True))
    curve = RiskCoverage.from_predictions(confidence / 20, correct)
    accepted = [
        5 * level
        for level in set(confidence)
        if 100 * (sum(~correct[confidence >= level]) + 1)
        <= target_error * (sum(confidence >= level) + 1)
    ]
    point = curve.find_point(target_error)
    assert (None if point is None else curve.threshold[point]) == min(accepted, default=None)


def test_commands_use_the_temperature_in_the_weights_file(tmp_path, capsys):
    write_images(tmp_path / "site", "{}/{}.png")
    options = {"width": 2, "hidden": 4}
    torch.manual_seed(0)  # with some weights, the confidence reaches 100%
    plain = replace(MODEL, network=Cnn(3, 16, **options), temperature=1)
    plain.save(tmp_path / "plain.safetensors", Spec(name="cnn", options=options))
    copy_with_temperature(tmp_path / "plain.safetensors", tmp_path / "best.safetensors", 0.05)
    assert load_classifier("best.safetensors").temperature == 0.05
    scaled = replace(plain, temperature=0.05)
    cli.main(["evaluate", "best.safetensors", "site", "--json"])
    assert json.loads(capsys.readouterr().out)["nll"] == evaluate(scaled, "site").nll
    assert evaluate(plain, "site").nll != evaluate(scaled, "site").nll
    cli.main(["predict", "best.safetensors", "site", "--min-confidence", "100%"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["class"], float(row["confidence"])) for row in rows] == [
        ("", x.confidence) for x in predict(scaled, "site")
    ]
