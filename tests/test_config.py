import ast
import re
import tomllib

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement
from torch import nn

from support import ROOT, create_dataset_files, create_tiny_config, make_trainer, write_files
from weatherproof.config.loading import load_config
from weatherproof.config.settings import Config
from weatherproof.errors import UserError
from weatherproof.models.traits import detect_traits
from weatherproof.pipeline.plan.study import Plan
from weatherproof.registry import get_built_in_entries
from weatherproof.registry.entries import Classifier
from weatherproof.runtime.syntax import normalise_ast

DEFAULT = load_config({})


def get_error_message(overrides, files=()):
    with pytest.raises(UserError) as caught:
        load_config(overrides, files)
    return str(caught.value)


def get_addresses(stage, **changes):
    return {job.address for job in Plan(create_tiny_config(**changes)).list_stage_jobs(stage)}


@pytest.mark.parametrize(
    "typed",
    [
        "corruptions: [Snow, RAIN]",
        "corruptions: snow, rain",
        "methods: [Vanilla, AT, AugMix, MDA, MRT, MAT, MDAT, MRAT]",
        "munit: {rate: 1e-4, iterations: 3e4}",
        "at: {radius: 8 / 255}",
        "search: {radius: 1, steps: 10.0}",
        "classifiers: CNN",
        "dataset: {kind: CURE_TSR, path: None, unreal: 'no'}",
        "seeds: ['0', '1', '2', '3', '4']",
        "train_severities: [2.0, '5']",
        "munit: {iterations: '30000'}",
        "training:",
        "evaluation: {adaptations: None}",
    ],
)
def test_equivalent_spellings_give_the_same_config(typed):
    assert load_config(yaml.safe_load(typed)) == DEFAULT


def test_every_error_is_reported_at_once():
    message = get_error_message(
        {
            "trainig": {},
            "search": {"stpes": 3, "samples": "ten"},
            "methods": ["mdaa"],
            "corruptions": ["snoww"],
            "train_severities": [6],
            "seeds": [1, "1"],
            "dataset": {"path": "no/such/file.zip"},
            "evaluation": {"temperature": True},
        }
    )
    for expected in (
        "trainig: no such setting. Did you mean training?",
        "search.stpes: no such setting. Did you mean steps?",
        "search.samples: must be a whole number, not 'ten'",
        "methods: 'mdaa' is not valid. Did you mean mda?",
        "corruptions: 'snoww' is not valid. Did you mean snow?",
        "train_severities: '6' is not valid. Choose from 1, 2, 3, 4, 5.",
        "seeds: 1 is listed more than once",
        "no/such/file.zip does not exist",
    ):
        assert expected in message


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("evaluation: {adaptations: [batchnorm]}", "nothing can be adapted"),
        ("batchnorm: {prior: auto}", "batchnorm.prior: auto needs evaluation.holdout"),
        ("batchnorm: {prior: auto}", "needs evaluation.holdout_corruptions"),
        ("evaluation: {holdout_corruptions: snow}", "snow is also tested"),
        ("study: ../elsewhere", "study: must be a directory name"),
        ("dataset: {size: 30}", "munit needs a multiple of 4"),
        ("training: {rate: .nan}", "training.rate: must be a number"),
        ("training: {epochs: yes}", "training.epochs: must be a whole number"),
        ("compute: {threads: many}", "compute.threads: must be a whole number or auto, not 'many'"),
        ("compute: {device: gpu}", "compute.device: 'gpu' is not valid"),
        ("training: {per_classifier: {cnn: {epoch: 2}}}", "no such setting. Did you mean epochs?"),
        ("training: 5", "training: must be a section of keys"),
        ("keep_finished: true", "keep_finished: no such setting"),
        ("confirm: yes", "confirm: no such setting"),
        ("dataset: {url: ftp://x}", "dataset.url: must start with"),
        ("dataset: {url: 'http://127.0.0.1/', path: .}", "Give one of them"),
        ("reads: {'a:B': [x]}", "reads.a:B: is no class of yours"),
        ("methods: []", "methods: needs at least one entry"),
        ("methods: [nowhere.at_all:Thing]", "cannot load nowhere.at_all:Thing"),
        ("methods: ['examples.network:Perceptron']", "must be a subclass of weatherproof.Method"),
        ("classifiers: ['examples.method:Corners']", "does not fit its arguments"),
    ],
)
def test_error_names_the_setting(typed, expected):
    assert expected in get_error_message(yaml.safe_load(typed))


@given(
    st.sampled_from(
        [
            (key, inner)
            for key, value in DEFAULT.model_dump().items()
            for inner in (value if type(value) is dict else [None])
        ]
    ),
    st.sampled_from([None, [], {}, {"a": 1}, [[1]], [None], "x", -1, 0.5, True, "1e999", "1/0"]),
)
def test_any_value_is_accepted_or_explained(key_path, value):
    key, inner = key_path
    try:
        config = load_config({key: {inner: value} if inner else value})
    except UserError as error:
        assert key in str(error)
    else:
        assert Plan(config).runs


def test_a_key_set_twice_is_not_silently_dropped(tmp_path):
    (tmp_path / "a.yaml").write_text("training: {epochs: 3}\ntraining: {batch_size: 8}\n")
    assert "training: is set 2 times" in get_error_message({}, [tmp_path / "a.yaml"])


@pytest.mark.parametrize("file", sorted(ROOT.glob("studies/*.yaml")), ids=lambda path: path.stem)
def test_each_shipped_study_plans(file, tmp_path):
    overrides = yaml.safe_load(file.read_text())
    if "path" in overrides.get("dataset", {}):
        files = create_dataset_files()
        if file.stem == "site":
            files |= {
                path.replace("test/", "train-site/"): files[path]
                for path in files
                if "test/" in path
            }
        overrides["dataset"]["path"] = str(write_files(tmp_path, files))
    if "timm/" in str(overrides.get("classifiers")):
        overrides["classifiers"] = ["timm/test_resnet.r160_in1k"]
    plan = Plan(load_config(overrides, [file]))
    assert plan.config.directory.name == file.stem
    assert plan.runs


def test_a_set_is_one_model_whatever_its_spelling():
    both = {"methods": ["mda"], "corruptions": ["snow", "rain"]}
    plan = Plan(create_tiny_config(**both, train_corruptions="snow+rain", train_severities="2+5"))
    (run,), (model,) = plan.runs, plan.variations
    assert (run.train_corruption, run.train_severity) == ("snow+rain", "2+5")
    assert len(run.predictions) == 2
    assert len(plan.index.jobs[model.job].inputs["corrupted"]) == 4
    respelt = {"train_corruptions": [["Rain", "snow"]], "train_severities": ["5 + 2"]}
    assert get_addresses("runs", **both, **respelt) == {run.job}


def test_variation_seeds_can_be_per_seed():
    study = {"methods": ["mda"], "seeds": [0, 1]}
    assert len(get_addresses("variations", **study)) == 1
    assert len(get_addresses("variations", **study, variation_seeds="per-seed")) == 2


def test_adaptation_and_compute_settings_retrain_nothing():
    changes = {"evaluation": {"adaptations": ["batchnorm-full"]}, "compute": {"threads": 2}}
    for stage in ("runs", "predictions"):
        before = get_addresses(stage, classifiers="cnn-bn")
        after = get_addresses(stage, classifiers="cnn-bn", **changes)
        assert before == after if stage == "runs" else before < after


def test_a_set_too_large_to_adapt_at_once_is_rejected():
    changes = {"evaluation": {"adaptations": "batchnorm"}, "drawn": {"test": 20_000}}
    assert Plan(
        create_tiny_config(
            classifiers="cnn-bn", **changes | {"evaluation": {"adaptations": "batchnorm-full"}}
        )
    ).runs
    changes["batchnorm"] = {"batch_size": 20_000}
    with pytest.raises(UserError, match="the limit is 16,384"):
        Plan(create_tiny_config(classifiers="cnn-bn", **changes))


def get_skeleton(source):
    return str(normalise_ast(ast.parse(source)))


def test_settings_that_make_the_output_constant_are_rejected():
    single_image = {"classifiers": "cnn-bn", "evaluation": {"adaptations": "batchnorm-single"}}
    with pytest.raises(UserError, match="batch_size=1 makes the output of cnn-bn constant"):
        Plan(create_tiny_config(**single_image, batchnorm={"prior": 0}))
    plan = Plan(create_tiny_config(**single_image, batchnorm={"curve": [1, 2]}))
    points = [
        plan.index.jobs[row.stored[5][0]].settings
        for row in plan.runs[0].predictions
        if row.on_curve
    ]
    assert {
        (settings.stream.batch_size, settings.adaptation.options["prior"]) for settings in points
    } == {(1, 16), (2, 0), (2, 16)}


def make_eval_mode_network(classes, size):
    """It arrives in eval mode, and its batch norm always uses the batch's statistics."""
    norm = nn.BatchNorm1d(classes, track_running_stats=False)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * size**2, classes), norm).eval()


def test_eval_mode_network_trains_in_train_mode_and_is_scored_in_shuffled_batches():
    assert make_trainer("vanilla", "test_config:make_eval_mode_network")[0].network[2].training
    (job,) = Plan(
        create_tiny_config(classifiers="test_config:make_eval_mode_network")
    ).list_stage_jobs("predictions")
    assert job.settings.stream.shuffle


def test_fingerprint_ignores_only_nonfunctional_changes():
    source = "def f(x):\n    if x: raise Odd('a')\n    return x + 1\n"
    reworded = """
'''A.'''
def f( x: int ) -> int:
  "B."
  log.info("step %d", x)
  if x: raise Odd(f"{x} is odd")
  print(f"{x}")
  return (x + 1)  # C
"""
    assert get_skeleton(source) == get_skeleton(reworded)
    others = ("1", "2", "1.0", "'1'", "x", "1; print(x.pop())", "1; x.error(2)", "log.info(x)")
    assert len({get_skeleton(source.replace("1", other)) for other in others}) == len(others)
    assert get_skeleton(source) != get_skeleton(source.replace("Odd", "StopIteration"))


def test_config_yaml_lists_every_default():
    written = yaml.safe_load((ROOT / "config.yaml").read_text())
    assert load_config(written) == Config()
    for key, value in Config().model_dump().items():
        assert not isinstance(value, dict) or written[key].keys() == value.keys()


@pytest.mark.parametrize("name", ["2027_01_02", "1.10", "007", "1e3"])
def test_a_name_that_looks_like_a_number_is_kept(name, tmp_path):
    (file := tmp_path / "a.yaml").write_text(f"study: {name}")
    assert load_config(yaml.safe_load(file.read_text()), [file]).study == name
    assert (
        load_config({"study": float(name)}, [ROOT / "config.yaml"], [f"study={name}"]).study == name
    )


@pytest.mark.parametrize(
    "entry",
    [entry for entry in get_built_in_entries(Classifier).values() if entry.traits],
    ids=lambda entry: entry.name,
)
def test_registry_traits_match_each_network(entry):
    assert entry.traits == detect_traits(DEFAULT.make_spec(entry), 32)


def read_pins():
    text = (ROOT / "envs/requirements.txt").read_text()
    return dict(re.findall(r"^([\w-]+)==(\S+)", text, re.MULTILINE))


def read_requirements(*extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = (line for extra in extras for line in project["optional-dependencies"][extra])
    return list(map(Requirement, [*project["dependencies"], *optional]))


def test_the_pinned_versions_lie_in_the_packages_ranges():
    pins = read_pins()
    for requirement in read_requirements("corruptions", "export"):
        assert pins[requirement.name] in requirement.specifier
        assert "==" not in str(requirement.specifier)


def test_the_conda_environment_has_the_pinned_versions():
    python, _, pip = yaml.safe_load((ROOT / "envs/weatherproof.yaml").read_text())["dependencies"]
    names = sorted(
        item.name for item in read_requirements("corruptions") if "snakemake" not in item.name
    )
    assert pip["pip"] == [f"{name}=={read_pins()[name]}" for name in names]
    assert python == f"python={(ROOT / '.python-version').read_text().strip()}"


def test_validation_images_are_held_out_only_where_they_are_needed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scaled = {"evaluation": {"temperature": True}}
    assert [
        Plan(create_tiny_config(**changes)).config.validation_fraction for changes in ({}, scaled)
    ] == [0, 0.1]
    with pytest.raises(UserError, match="temperature: needs validation images"):
        Plan(create_tiny_config(dataset={"validation": 0}, **scaled))
