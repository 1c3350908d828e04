"""Tables and reports of staged studies, whose correct conclusions are known."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from staged import FakeStudy

from support import create_dataset_files, write_files
from weatherproof.analysis.misclassifications import select_confusion_examples
from weatherproof.evaluation.metrics import Outcomes
from weatherproof.registry import get_built_in_entries
from weatherproof.registry.entries import Adaptation, TrainingMethod
from weatherproof.report import glossary
from weatherproof.schema.conditions import SITE as SITE_SEVERITY

FILES = create_dataset_files(images_per_class=4)
ONE_SEVERITY = {"severities": [5]}
WITH_VALIDATION = {"validation": 0.1}
SITE = {"corruptions": ["yard"], "classifiers": ["cnn-bn"], "methods": ["vanilla", "augmix"]}
SITE["dataset"] = {"kind": "folder", "path": "photos"}
SITE["evaluation"] = {"adaptations": ["batchnorm-site", "batchnorm"]}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_photos(tmp_path):
    def write(*names, flat=()):
        sources = [
            (*path.split("/")[1:], FILES[path]) for path in FILES if path.startswith("train/")
        ]
        for name in ("train", *names, *flat):
            separator = "-" if name in flat else "/"
            files = {f"{label}{separator}{name}{file}": content for label, file, content in sources}
            write_files(tmp_path / "photos" / name, files)

    return write


def make_accuracy_by_method(**scores):
    return lambda scoring: scores[scoring.method]


def read_choice(study, directory="best"):
    """Return choice.json, after checking that the weights file is the model that it names."""
    choice = json.loads((study.directory / directory / "choice.json").read_text())
    with safe_open(study.directory / directory / "weights.safetensors", "np") as weights:
        assert weights.metadata()["address"] == choice["model"]
    return choice


def extract_text(page):
    """Return the visible text of `page`, without the settings."""
    return " ".join(re.sub(r"(?s)<style>.*</style>|<pre>.*</pre>|<.*?>", " ", page).split())


def test_collapsed_classifier_is_flagged_and_not_recommended():
    imbalanced_labels = np.array([0] * 250 + [1] * 50)
    methods = {"methods": ["vanilla", "augmix"], "evaluation": ONE_SEVERITY}
    study = FakeStudy(
        make_accuracy_by_method(vanilla=None, augmix=80), imbalanced_labels, **methods
    )
    vanilla, augmix = study.read_table("recipes").itertuples()
    assert (vanilla.accuracy, vanilla.majority) == pytest.approx([250 / 3] * 2)
    assert (vanilla.balanced_accuracy, vanilla.flag, augmix.recommended) == (50, "collapsed", True)
    assert "use AugMix" in study.read_text("answer")
    assert "not significantly above the majority-class baseline of 83.3%" in study.read_text(
        "answer"
    )


def test_nothing_is_recommended_if_all_collapsed_or_diverged():
    changes = {"methods": ["vanilla", "at"], "evaluation": ONE_SEVERITY, "dataset": WITH_VALIDATION}
    study = FakeStudy(
        make_accuracy_by_method(vanilla=None, at=40), losses={"at": [2, 3]}, **changes
    )
    assert study.read_text("answer").startswith("No recipe can be recommended")
    assert "Training diverged for AT (seed 0)" in study.read_text("notes")
    assert "Do not deploy it" in read_choice(study)["warnings"][0]


def test_cheapest_recipe_that_is_not_significantly_worse_is_recommended():
    def get_accuracy(scoring):
        return {"vanilla": 60, "mda": 80, "mat": 80.5}[scoring.method] + (scoring.seed - 1) / 2

    changes = {"methods": ["vanilla", "mda", "mat"], "seeds": [0, 1, 2], "evaluation": ONE_SEVERITY}
    study = FakeStudy(get_accuracy, minutes={"mda": 2, "mat": 10}, **changes)
    assert "use MDA5: 80.0% test accuracy" in study.read_text("answer")
    assert "not significantly worse than MAT5" in study.read_text("answer")
    assert "2.0 minutes of training against 10.0" in study.read_text("answer")
    assert "too small" not in study.read_text("answer")
    assert "results/tiny/runs/mda-cnn-overlay-snow-5-seed0" in " ".join(
        study.read_table("answers").text
    )
    assert "The test images rank the recipes" in study.read_text("notes")
    assert not (study.directory / "best").exists()


@pytest.mark.parametrize(
    ("images", "spread", "expected"), [(20, 0, "test images"), (400, 9, "seeds")]
)
def test_underpowered_study_names_the_limiting_sample(images, spread, expected):
    def get_accuracy(scoring):
        return {"vanilla": 70, "at": 75}[scoring.method] + spread * scoring.seed

    changes = {"methods": ["vanilla", "at"], "seeds": [0, 1], "evaluation": ONE_SEVERITY}
    sentence = FakeStudy(get_accuracy, np.arange(images) % 4, **changes).read_text("answer")
    assert re.search(f"too small to tell AT from Vanilla.* Add {expected}", sentence)


def test_adaptation_can_be_recommended_and_its_harm_is_reported():
    def get_accuracy(scoring):
        return {"vanilla": (50, 80), "mat": (80, 60)}[scoring.method][scoring.adaptation != "none"]

    evaluation = ONE_SEVERITY | {"adaptations": ["batchnorm"]}
    changes = {"methods": ["vanilla", "mat"], "classifiers": ["cnn-bn"], "evaluation": evaluation}
    study = FakeStudy(get_accuracy, minutes={"mat": 10}, **changes)
    assert "use Vanilla + batchnorm" in study.read_text("answer")
    harm = r"batchnorm does worse than no adaptation for MAT5: .* is 20\.0 points higher\."
    assert re.search(harm, study.read_text("notes"))


def test_recipe_and_seed_are_selected_on_validation_only():
    def get_accuracy(scoring):
        favoured = 60 + 20 * (scoring.method == "at") + 5 * (scoring.seed == 1)
        return favoured if scoring.split == "validation" else 150 - favoured

    changes = {
        "methods": ["vanilla", "at", "oracle"],
        "seeds": [0, 1, 2],
        "evaluation": ONE_SEVERITY,
    }
    study = FakeStudy(
        lambda scoring: 99 if scoring.method == "oracle" else get_accuracy(scoring),
        dataset=WITH_VALIDATION,
        **changes,
    )
    choice = read_choice(study)
    assert (choice["method"], choice["seed"], choice["basis"]) == ("at", 1, "validation")
    assert (choice["validation_accuracy"], choice["test_accuracy"]) == (85, 65)
    assert "AT, in results/tiny/best/: 65.0% test accuracy" in study.read_text("answer")


def test_collapse_on_test_images_withdraws_recommendation_but_not_selection():
    def get_accuracy(scoring):
        return 50 if scoring.method == "vanilla" else 90 if scoring.split == "validation" else None

    study = FakeStudy(
        get_accuracy, methods=["vanilla", "at"], evaluation=ONE_SEVERITY, dataset=WITH_VALIDATION
    )
    assert read_choice(study)["method"] == "at"
    assert "AT ranks first, but collapsed on the test images" in study.read_text("answer")
    assert not study.read_table("recipes").recommended.any()


def test_methods_are_ranked_only_where_all_were_scored():
    """MDA is the worse on snow, and would lead if only Vanilla's mean included rain."""

    def get_accuracy(scoring):
        return 10 if scoring.corruption == "rain" else {"vanilla": 80, "mda": 70}[scoring.method]

    changes = {
        "corruptions": ["snow", "rain"],
        "train_corruptions": ["snow"],
        "dataset": WITH_VALIDATION,
    }
    study = FakeStudy(get_accuracy, methods=["vanilla", "mda"], evaluation=ONE_SEVERITY, **changes)
    assert study.read_table("mce").mce.tolist() == pytest.approx([100, 150])
    assert "cover only snow" in study.read_text("notes")
    assert [read_choice(study, f"best/{name}")["corruption"] for name in ("snow", "rain")] == [
        "snow",
        "rain",
    ]


def test_the_papers_tables_are_cited_only_in_the_papers_study():
    changes = {"methods": ["mda", "mat"], "seeds": [0, 1], "evaluation": ONE_SEVERITY}
    cited = ["Table 1", "Table 2", "Table 3", "Beside the paper", "training.epochs is 2, not 100"]
    for kind in ("cure-tsr", "drawn"):
        page = FakeStudy(
            lambda scoring: 70 + scoring.seed, dataset={"kind": kind}, **changes
        ).render_report()
        assert [text in page for text in cited] == [kind == "cure-tsr"] * len(cited)


def test_synthetic_and_real_severities_share_no_curve_and_no_mce(write_photos):
    write_photos("test", "test-snow-4", "test-snow-5")

    def get_accuracy(scoring):
        return {"vanilla": 80, "at": 90 if scoring.severity > 3 else 60}[scoring.method]

    study = FakeStudy(get_accuracy, methods=["vanilla", "at"], dataset=SITE["dataset"])
    mce = study.read_table("mce").query("variant == 'AT'").set_index("origin").mce
    assert mce.to_dict() == pytest.approx({"real": 50, "drawn": 200})
    assert "Severity 3, synthetic Severity 4 Severity 5" in extract_text(study.render_report())
    curves = {name for name in study.figures if "severity" in name}
    assert curves == {"severity-snow-real", "severity-snow-drawn"}


def test_site_report_mentions_no_severity_or_paper(write_photos):
    write_photos("val-yard", "test-yard", flat=["train-yard"])
    gain = {"none": 0, "batchnorm-site": 20, "batchnorm": 21}
    study = FakeStudy(
        lambda scoring: 50 + 9 * (scoring.method == "augmix") + gain[scoring.adaptation], **SITE
    )
    assert study.read_table("metrics").severity.isna().all()
    choice = read_choice(study)
    assert (choice["method"], choice["adaptation"]) == ("augmix", "batchnorm-site")
    assert choice["model"].startswith("sites/")
    page = study.render_report()
    assert not re.findall(
        r"(?i)severit\w*|paper|Table \d|mCE|\bnan\b|G\(x", extract_text(page).split("Data and")[0]
    )
    assert "Method none batchnorm-site batchnorm Vanilla 50.0 70.0 71.0" in extract_text(page)
    assert "<b>80.0</b>" in page
    assert "recipes-yard" in study.figures


def test_unlabelled_site_selects_by_mutual_information(write_photos):
    """AT is best on clean images. MDA is most confident at the site, but fails on clean images."""
    write_photos(flat=["train-yard"])
    scores = {"vanilla": (90, 40), "at": (92, 30), "augmix": (90, 70), "mda": (50, 99)}
    changes = SITE | {"methods": list(scores), "evaluation": {}}
    study = FakeStudy(
        lambda scoring: scores[scoring.method][scoring.split == "unlabelled"], **changes
    )
    choice = read_choice(study)
    assert (choice["method"], choice["basis"], choice["test_accuracy"]) == (
        "augmix",
        "unlabelled",
        None,
    )
    assert (study.read_table("metrics").severity == 0).all()
    assert study.read_table("recipes").far_behind.tolist() == [False, False, False, True]
    assert "chosen without labels" in study.read_text("answer")
    assert "yard has no labelled test images" in study.render_report()


def test_a_sweep_gives_one_table_and_figure_and_its_best_value_by_validation():
    def get_accuracy(scoring):
        by_steps = {1: (60, 70), 2: (80, 65), 10: (79.5, 90), None: (40, 40)}
        return by_steps[scoring.options.get("steps")][scoring.split == "test"]

    sweep = {"search.steps": [10, 1, 2], "overlay.iterations": [3]}
    findings = {"description": "Streaks & <haze>.", "warning": "Nothing fits."}
    changes = {"methods": ["vanilla", "mat"], "evaluation": ONE_SEVERITY, "sweep": sweep}
    study = FakeStudy(get_accuracy, findings=findings, **changes)
    table = study.read_table("sweep").fillna(0)
    assert table["search.steps"].tolist() == [0, 10, 1, 2]
    assert table.best_value.tolist() == [False, False, False, True]
    assert set(study.read_table("pairs").method_2.str.extract(r"steps=(\d+)")[0]) == {"2"}
    assert study.read_table("metrics").groupby("method").size().to_dict() == {
        "mat": 6,
        "vanilla": 2,
    }
    assert read_choice(study)["swept"]["search.steps"] == "2"
    assert "for MAT5 (not significantly better than 1 other)" in study.read_text("answer")
    page = study.render_report()
    assert set(study.figures) == {"sweep", "reliability", "training-loss", "risk-coverage"}
    assert (page.count("Streaks &amp; &lt;haze&gt;."), page.count("Nothing fits.")) == (1, 2)


def test_batch_size_curve_has_every_size_and_matching_baseline():
    def get_accuracy(scoring):
        return {"snow": 80, "rain": 40, "": 90}[scoring.corruption] + (scoring.adaptation != "none")

    changes = {"corruptions": ["snow", "rain"], "train_corruptions": ["snow"]}
    changes |= {"methods": ["vanilla", "mda"], "classifiers": ["cnn-bn"]}
    changes["evaluation"] = ONE_SEVERITY | {"adaptations": ["batchnorm"]}
    study = FakeStudy(get_accuracy, batchnorm={"curve": [2, 8], "prior": 4}, **changes)
    assert (
        "<td>batchnorm</td><td class=number>256</td><td class=number>4</td>"
        in study.render_report()
    )
    curve = study.read_table("adaptation-curve")
    assert curve.n.tolist() == [2, 2, 8, 8]
    assert (set(curve.error), set(curve.unadapted_error)) == ({39}, {40})


def test_figures_fit_a_column_and_take_a_users_style(tmp_path):
    def render_figure(**changes):
        study = FakeStudy(make_accuracy_by_method(vanilla=70), evaluation=ONE_SEVERITY, **changes)
        study.render_report()
        return Image.open(study.figures["reliability"]).convert("RGB")

    assert render_figure().width == 3.3 * 200
    (tmp_path / "mine.mplstyle").write_text(
        "figure.figsize: 2, 2\naxes.prop_cycle: cycler(color=['FF00FF'])\ntext.usetex: True"
    )
    styled = render_figure(report={"style": "mine.mplstyle"})
    assert styled.width == 2 * 200
    assert (np.array(styled) == [255, 0, 255]).all(axis=2).any()


def test_glossary_covers_every_built_in_method_and_adaptation():
    assert set(glossary.METHODS) == set(get_built_in_entries(TrainingMethod))
    assert set(glossary.ADAPTATIONS) == set(get_built_in_entries(Adaptation))


def test_examples_are_most_confident_errors_of_most_frequent_confusions():
    labels, predicted = np.array([[0, 0, 0, 1, 1, 2], [1, 1, 0, 0, 2, 2]])
    confidence = np.array([0.5, 0.6, 1, 0.7, 0.9, 1])
    examples = select_confusion_examples(Outcomes(labels, predicted, confidence, None, None))
    assert examples == [(1, 2), (4, 1), (3, 1)]


def test_unlabelled_sweep_names_its_criterion(write_photos):
    write_photos(flat=["train-yard"])
    changes = SITE | {"methods": ["at", "mat"], "evaluation": {}}
    changes["sweep"] = {"search.steps": [2, 9], "at.steps": [2, 9]}
    study = FakeStudy(
        lambda scoring: (
            11 * scoring.options.get("steps", 1) if scoring.split == "unlabelled" else 80
        ),
        **changes,
    )
    sentence = "Best on the unlabelled images: at.steps=9 for AT; search.steps=9 for MAT."
    assert sentence in study.read_text("answer")
    assert "best by mutual information." in study.render_report()


def test_headline_names_a_test_time_adapter_that_beats_the_stored_model(write_photos):
    write_photos("val-yard", "test-yard")
    changes = SITE | {"methods": ["vanilla"], "evaluation": {"adaptations": ["batchnorm"]}}
    study = FakeStudy(lambda scoring: 60 if scoring.adaptation == "none" else 78, **changes)
    assert (
        "Vanilla + batchnorm scores 18.0 points more" in study.read_text("answer").splitlines()[0]
    )


def test_a_vanished_class_is_a_warning_beside_the_model(write_photos):
    write_photos(flat=["train-yard"])
    changes = SITE | {"methods": ["vanilla"], "evaluation": {}}
    study = FakeStudy(lambda scoring: 90, **changes)
    assert not study.read_table("predicted-classes").vanished.any()
    (job,) = study.plan.runs[0].validation[0].stored[SITE_SEVERITY][:1]
    arrays = dict(np.load(file := study.plan.index.jobs[job].output))
    arrays[f"logits_{SITE_SEVERITY}"][:, 2] = -9
    np.savez(file, **arrays)
    study._run_script("tables", study.plan.tables)
    assert "hardly predicts class 2 there: 0 of 400 images" in " ".join(
        read_choice(study)["warnings"]
    )
