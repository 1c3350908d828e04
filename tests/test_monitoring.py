"""Monitoring and active learning, on Gaussian classes whose posterior is known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.optimize import minimize
from torch import nn
from torch.nn import functional as F

from support import encode_image, write_files
from weatherproof import monitor, suggest
from weatherproof.deployment import suggestion
from weatherproof.deployment.monitoring import (
    ClassFrequency,
    Monitoring,
    assess_batches,
    measure_shift,
)
from weatherproof.deployment.suggestion import Candidates, choose_images, select_exemplars
from weatherproof.errors import UserError
from weatherproof.evaluation.reference import Embedding, Reference
from weatherproof.models.weights import TrainedClassifier
from weatherproof.schema.framing import Framing

CLASSES, WIDTH = ["a", "b", "c", "<d>"], 48
MEANS = 2.5 * torch.eye(4, WIDTH)
OFFSET = 4 * torch.eye(WIDTH)[10]  # a direction that the head ignores


def draw_images(count, proportions=(1, 1, 1, 1), offset=0, contrast=1):
    """Return an embedding, with the logits of the unshifted posterior, and its accuracy."""
    labels = torch.multinomial(torch.tensor(proportions).float(), count, replacement=True)
    features = contrast * MEANS[labels] + torch.randn(count, WIDTH) + offset
    logits = features @ MEANS.T
    return Embedding(logits, features), 100 * float((logits.argmax(1) == labels).float().mean())


def assess(reference, embedding):
    batches = map(Embedding, embedding.logits.split(64), embedding.features.split(64))
    return assess_batches(reference, batches, len(embedding.logits), CLASSES)


@pytest.fixture
def reference():
    torch.manual_seed(0)
    return Reference.decode(Reference.from_embeddings([draw_images(500)[0]], None, 1).encode())


@pytest.mark.parametrize("count", [20, 200, 5000])
def test_unshifted_batches_raise_no_alarm(reference, count):
    for _ in range(10):
        embedding, accuracy = draw_images(count)
        result = assess(reference, embedding)
        assert (result.shifted, result.class_mix_changed) == (False, False)
        assert result.estimated_accuracy == pytest.approx(accuracy, abs=100 / count**0.5)


def test_a_label_shift_is_reported_as_that(reference):
    embedding, accuracy = draw_images(1000, (9, 1, 0, 0))
    result = assess(reference, embedding)
    assert (result.shifted, result.class_mix_changed) == (False, True)
    assert result.estimated_accuracy == pytest.approx(accuracy, abs=4)
    assert "alone is no failure: a 8" in str(result)


def test_only_classes_that_gained_predictions_are_listed():
    frequencies = [("a", 90, 20), ("b", 10, 10), ("c", 0, 70)]
    result = Monitoring(
        50, 0, False, 0, True, None, None, [ClassFrequency(*x) for x in frequencies]
    )
    assert "no failure: a 90% (was 20%).\n" in str(result)


def test_a_covariate_shift_is_flagged_with_its_loss_of_accuracy(reference):
    embedding, accuracy = draw_images(1000, offset=OFFSET, contrast=0.7)
    result = assess(reference, embedding)
    assert (result.shifted, result.class_mix_changed) == (True, False)
    assert result.shift == pytest.approx(4**2 / WIDTH, rel=0.4)
    assert result.estimated_accuracy == pytest.approx(accuracy, abs=8)


def test_confident_collapse_gets_no_estimate_even_at_the_models_own_site(reference):
    def draw_collapsed():
        return draw_images(400, offset=OFFSET + 2 * MEANS[0], contrast=0.3)

    embedding, accuracy = draw_collapsed()
    with_site = Reference.from_embeddings([draw_images(500)[0], draw_collapsed()[0]], None, 1)
    for summary, is_shifted in ((reference, True), (with_site, False)):
        result = assess(summary, embedding)
        assert (result.shifted, result.estimated_accuracy) == (is_shifted, None)
        assert result.accuracy_range[0] == pytest.approx(accuracy, abs=8)


def test_a_mixture_of_the_models_domains_is_no_shift():
    torch.manual_seed(0)
    summary = Reference.from_embeddings([draw_images(300, offset=x)[0] for x in (0, OFFSET)])
    mixture = draw_images(200, offset=OFFSET * (torch.arange(200) % 2)[:, None])[0]
    assert assess(summary, mixture).shifted is False
    assert assess(summary, draw_images(200, offset=-OFFSET)[0]).shifted


def test_validation_images_correct_an_overconfident_model():
    torch.manual_seed(0)
    (logits, features), accuracy = draw_images(4000)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    overconfident = Embedding(4 * logits, features)
    summary = Reference.from_embeddings([overconfident], (overconfident.logits, labels))
    assert summary.temperature == pytest.approx(4, rel=0.15)
    assert assess(summary, overconfident).estimated_accuracy == pytest.approx(accuracy, abs=2)


@pytest.mark.parametrize(("validation_count", "has_estimate"), [(19, False), (20, True)])
def test_unchecked_confidences_give_no_estimate(validation_count, has_estimate):
    torch.manual_seed(0)
    embedding = draw_images(200)[0]
    logits = embedding.logits[:validation_count]
    result = assess(Reference.from_embeddings([embedding], (logits, logits.argmax(1))), embedding)
    assert (result.shifted, result.estimated_accuracy is not None) == (False, has_estimate)
    assert ("too few validation images" in str(result)) != has_estimate


def test_too_few_images_get_no_verdict(reference):
    result = assess(reference, draw_images(3)[0])
    assert (result.shifted, result.estimated_accuracy) == (None, None)


def test_mixture_weights_match_a_general_solver(reference):
    mean = reference.whiten(draw_images(50, (3, 1, 1, 0), OFFSET / 2)[0].features).mean(0)
    shift, noise, weights = measure_shift(reference, mean, 0)
    offsets = (reference.means - mean).double().numpy()
    expected = minimize(
        lambda w: np.square(w @ offsets).sum(),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )
    assert shift + noise == pytest.approx(expected.fun)
    assert weights.numpy() == pytest.approx(expected.x, abs=1e-3)


@given(st.integers(0, 1000), st.integers(1, 25), st.integers(1, 10))
def test_exemplars_match_a_plain_greedy_search(seed, row_count, count):
    torch.manual_seed(seed)
    features, weights = torch.randn(row_count, 3), torch.rand(row_count)
    similarities = (F.normalize(features) @ F.normalize(features).T).clamp(min=0).square()

    def measure_coverage(rows):
        return float(weights @ similarities[:, rows].amax(1)) if rows else 0

    expected = []
    for _ in range(min(count, row_count)):
        covered = measure_coverage(expected)
        gains = {
            row: (measure_coverage([*expected, row]) - covered) * weights[row] ** 0.5
            for row in range(row_count)
            if row not in expected
        }
        expected.append(max(gains, key=gains.get))
    assert select_exemplars(features, weights, count).tolist() == expected


def test_suggestions_are_uncertain_and_not_copies_of_each_other(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(suggestion, "CANDIDATE_COUNT", 200)
    logits, features = (column.repeat(3, 1) for column in draw_images(300)[0])
    candidates = Candidates.from_embedding(torch.arange(900), Embedding(logits, features), 1)
    chosen = choose_images(map(candidates.select, torch.arange(900).split(64)), 20)
    assert len((chosen.rows % 300).unique()) == 20
    assert chosen.confidences.max() < candidates.confidences.quantile(0.3)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A network of the mean colour. It comes with the directories day/, more/ and night/."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name, low, high in (("day", 128, 256), ("more", 128, 256), ("night", 0, 64)):
        colours = rng.integers(low, high, (40, 3)).tolist()
        images = [encode_image(Image.new("RGB", (16, 16), tuple(x))) for x in colours]
        write_files(tmp_path / name, {f"<{row}>.png": x for row, x in enumerate(images)})
    torch.manual_seed(0)
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4))
    return TrainedClassifier(network, CLASSES, Framing(16), 0)


def test_a_model_without_a_stored_reference_takes_one(model, tmp_path, caplog):
    with pytest.raises(UserError, match="--reference"):
        monitor(model, "day")
    (tmp_path / "more/cut.png").write_bytes(b"")
    result = monitor(model, "more", reference="day")
    assert (result.shifted, result.images, result.unreadable) == (False, 40, 1)
    assert "more/cut.png is damaged" in caplog.text
    assert monitor(model, "night", reference="day").shifted


def test_suggest_leaves_out_labelled_images_and_escapes_its_sheet(model, tmp_path):
    (tmp_path / "night").rename(tmp_path / "day/a")
    suggestions = suggest(model, "day", 50, "sheet.html")
    assert {x.file for x in suggestions} == {f"day/<{row}>.png" for row in range(40)}
    sheet = (tmp_path / "sheet.html").read_text()
    assert (sheet.count("<img"), "<0>" in sheet, "&lt;0&gt;" in sheet) == (40, False, True)
    assert len(suggest(model, "day/a", 3, "sheet.html")) == 3
    (tmp_path / "sheet.html").write_text("notes")
    with pytest.raises(UserError, match="is not a contact sheet"):
        suggest(model, "day", 3, "sheet.html")


@pytest.mark.parametrize("path", ["dataset/train-fog", "dataset"])
def test_a_second_round_suggests_only_unlabelled_images(path, model, tmp_path):
    (tmp_path / "dataset/train").mkdir(parents=True)
    (tmp_path / "dataset/train-fog").mkdir()
    (tmp_path / "day").rename(tmp_path / "dataset/train/a")
    (tmp_path / "more").rename(tmp_path / "dataset/train-fog/b")
    (tmp_path / "night").rename(tmp_path / "dataset/train-fog/monday")
    files = [f"dataset/train-fog/monday/<{row}>.png" for row in range(40)]
    rows = [f"{file},{'a' * (row < 10)},b" for row, file in enumerate(files[:20])]
    (tmp_path / "dataset/train-fog.csv").write_text("\n".join(["file,label,predicted", *rows]))
    assert {x.file for x in suggest(model, path, 200)} == {*files[10:]}
