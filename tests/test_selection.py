"""The safeguards of a selection without labels, and the report's view by class."""

import numpy as np
import pandas as pd
import pytest

from weatherproof.analysis.answer import Answer
from weatherproof.analysis.class_breakdown import count_confusions, tabulate_predictions
from weatherproof.analysis.label_free import list_superseded_probes, measure_overturned
from weatherproof.analysis.ranking import Question
from weatherproof.evaluation.metrics import Outputs
from weatherproof.report.views import pivot_confusions

CLASSES = ["a", "b", "class"]


def make_outputs(predicted, confidence=0.9, labels=-1):
    return Outputs(CLASSES, *np.broadcast_arrays(labels, predicted, confidence))


def make_rows(**outputs_by_method):
    common = {"classifier": "cnn", "adaptation": "none", "seed": 0}
    return pd.DataFrame(
        {"method": x, "variant": x, "run": x, "outputs": outputs, **common}
        for x, outputs in outputs_by_method.items()
    )


@pytest.mark.parametrize(("confident_count", "expected"), [(40, [0, 0, 75]), (5, [np.nan] * 3)])
def test_overturned_counts_only_confident_predictions(confident_count, expected):
    rows = np.arange(100)
    site = make_rows(
        vanilla=make_outputs(0 * rows, np.where(rows < confident_count, 0.99, 0.5)),
        corrects=make_outputs((rows >= 40) * 1),
        scatters=make_outputs((rows >= 10) * 1),
    )
    overturned = measure_overturned(site, make_rows(vanilla=make_outputs(rows % 3, 0.95)))
    actual = [overturned[name, "none"] for name in ("vanilla", "corrects", "scatters")]
    assert actual == pytest.approx(expected, nan_ok=True)


def test_linear_probe_is_superseded_only_on_its_own_backbone():
    methods = ["linear-probe", "adapted-probe", "linear-probe", "vanilla"]
    recipes = pd.DataFrame({"method": methods, "classifier": ["x", "x", "y", "x"]})
    assert list(list_superseded_probes(recipes)) == [0]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([150, 149, 1], [False, False, True]), ([200, 80, 20], [False] * 3), ([5, 5, 0], [False] * 3)],
)
def test_vanished_class_is_flagged_given_enough_images(counts, expected):
    table = tabulate_predictions(make_outputs(np.repeat(range(3), counts)))
    assert (table.vanished.tolist(), table.images.tolist()) == (expected, counts)


def test_a_class_that_is_rare_in_training_may_be_rare_at_the_site():
    outputs = make_outputs(np.repeat(range(3), [150, 149, 1]))
    table = tabulate_predictions(outputs._replace(training_counts=[50, 49, 1]))
    assert (table.clean_percent.tolist(), table.vanished.any()) == ([50, 49, 1], False)


def test_confusion_matrix_has_each_classes_recall():
    outputs = make_outputs([0, 0, 0, 2, 0], labels=[0, 0, 0, 0, 1])
    matrix = pivot_confusions(count_confusions(outputs).assign(question="q"), "q")
    assert matrix.columns.tolist() == ["class", "images", "recall", "as a", "as b", "as class"]
    assert matrix.to_numpy().tolist() == [["a", 4, 75, 3, 0, 1], ["b", 1, 0, 1, 0, 0]]


def test_a_model_selected_without_labels_keeps_its_fitted_temperature(tmp_path):
    recipe = {"variant": "Vanilla", "adaptation": "none", "seed": 0, "split": "validation"}
    site = pd.DataFrame([recipe | {"accuracy": np.nan, "temperature": np.nan}])
    clean = pd.DataFrame([recipe | {"accuracy": 90, "temperature": 1.5}])
    recipes = pd.DataFrame([recipe | {"rank": 1, "flag": "", "kept": True, "recommended": True}])
    question = Question("site", "site", site[:0], site, clean[:0], clean)
    assert Answer(question, recipes, tmp_path, tmp_path).temperature == 1.5
