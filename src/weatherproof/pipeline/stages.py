"""The stages of the pipeline, and the settings of the jobs that summarise a study."""

from typing import Any, Literal, NamedTuple

from weatherproof.config.settings import Config, Report
from weatherproof.schema.conditions import Condition
from weatherproof.schema.fields import Section
from weatherproof.schema.jobs import (
    AdapterSettings,
    DataSettings,
    FeatureSettings,
    OverlapSettings,
    PredictionSettings,
    PretrainedSettings,
    PriorSettings,
    ProbeSettings,
    RunSettings,
    SplitSettings,
    VariationSettings,
)


class ModelRow(Section):
    """The columns that name a model in the tables, and its address."""

    variation: str
    train_corruption: str
    train_severity: str
    seed: int
    job: str
    swept: dict[str, Any] = {}  # the value of each setting of `sweep`


class VariationRow(ModelRow):
    diagnostics: str


class PredictionRow(Section):
    adaptation: str
    stream: str
    corruption: str
    stored: dict[int, tuple[str, str]]  # for each severity, a job's address and a key in its output
    on_curve: bool  # it is only a point of the figure of error against n
    model: str | None = None  # the job whose weights give these scores with no further adaptation


class RunRow(ModelRow):
    classifier: str
    method: str
    predictions: list[PredictionRow]
    # The same on validation images. For a site that has none, on its unlabelled training images.
    validation: list[PredictionRow] = []
    overlaps: list[str] = []  # the jobs that list the images to exclude from both


class DataRow(Section):
    condition: Condition
    images: int | None  # None until a download has been read
    drawn_by: str | None
    identity: str | None
    job: str


class ReportSettings(Section):
    config: Config
    published: bool  # whether the data is the published archive, known by its checksum
    variations: list[VariationRow]
    runs: list[RunRow] = []
    data: list[DataRow] = []
    remarks: list[str] = []  # what planning ignored or added


class Invocation(Section):
    """The arguments of a script that inspects a whole study and stores no result."""

    config: Config
    cores: int
    memory_mb: int | None  # as --resources gives it
    confirm: str | None
    conditions: list[Condition]  # whose images are about to be read


class Stage(NamedTuple):
    """One kind of job. Its results are in results/<study>/<key in STAGES>/."""

    script: str  # in workflow/scripts/
    settings: type[Section]
    output: str  # written last, so the job is finished once it is there
    role: Literal["data", "model", "derived", "page"]
    uses_torch: bool = True
    uses_gpu: bool = False  # on a cluster, only these stages request one
    decodes_images: bool = False  # each core decodes images for the GPU
    is_grouped: bool = False  # its jobs share cluster allocations; its rule has the script's name
    noun: str | None = None  # for counting its jobs in the terminal


_WEIGHTS = "weights.safetensors"

# fmt: off
STAGES = {
    "data": Stage("prepare", DataSettings, "images.npz", "data", uses_torch=False),
    "duplicates": Stage("find_duplicates", OverlapSettings, "duplicates.json", "derived",
                        uses_torch=False),
    "variations": Stage("train_variation", VariationSettings, _WEIGHTS, "model",
                        uses_gpu=True, noun="variation model"),
    "judges": Stage("train_classifier", RunSettings, _WEIGHTS, "model"),
    "diagnostics": Stage("diagnose", SplitSettings, "diagnostics.json", "derived", is_grouped=True),
    "runs": Stage("train_classifier", RunSettings, _WEIGHTS, "model",
                  uses_gpu=True, noun="classifier"),
    "pretrained": Stage("fetch_pretrained", PretrainedSettings, _WEIGHTS, "data"),
    "features": Stage("extract_features", FeatureSettings, "features.npz", "derived",
                      uses_gpu=True, noun="feature extraction"),
    "probes": Stage("fit_probe", ProbeSettings, _WEIGHTS, "model", noun="linear probe"),
    "readouts": Stage("predict_from_features", PredictionSettings, "logits.npz", "derived",
                      uses_torch=False, is_grouped=True),
    "adapters": Stage("prepare_adapter", AdapterSettings, "state.safetensors", "derived",
                      uses_gpu=True),
    "sites": Stage("freeze_statistics", AdapterSettings, _WEIGHTS, "derived", uses_gpu=True),
    "priors": Stage("choose_prior", PriorSettings, "prior.json", "derived", is_grouped=True),
    "searches": Stage("choose_prior", PriorSettings, "prior.json", "derived",
                      uses_gpu=True, decodes_images=True),
    "predictions": Stage("predict", PredictionSettings, "logits.npz", "derived", is_grouped=True),
    "evaluations": Stage("predict", PredictionSettings, "scores.npz", "derived",
                         uses_gpu=True, decodes_images=True, noun="evaluation"),
    "previews": Stage("preview", ReportSettings, "record.json", "page", uses_torch=False),
    "summaries": Stage("tables", ReportSettings, "record.json", "page", uses_torch=False),
    "plots": Stage("plot", Report, "record.json", "page", uses_torch=False),
    "reports": Stage("report", ReportSettings, "record.json", "page", uses_torch=False),
}
# fmt: on
