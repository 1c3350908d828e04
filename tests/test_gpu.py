"""Without a GPU these run on a simulated one, and the slow ones only with SLOW=1."""

import os
from contextlib import nullcontext
from dataclasses import replace

import golden
import numpy as np
import pytest
import torch
from jobs import run_jobs
from simulated_gpu import simulate_gpu

from support import (
    METHODS,
    SIGNS,
    SNOWY,
    create_small_munit,
    create_small_overlay,
    create_tiny_config,
    create_variation,
    encode_image,
    have_equal_weights,
    make_trainer,
    needs_compiler,
    run_fitting,
    run_training,
    send_sigterm,
)
from weatherproof import adapt, fit, predict, predict_dataset
from weatherproof.adaptation.batchnorm import BatchNorm
from weatherproof.data.image_set import EncodedImages
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.data.tensors import DeviceImages
from weatherproof.errors import UserError
from weatherproof.evaluation.inference import predict_logits
from weatherproof.evaluation.model import Model
from weatherproof.models.cnn import BatchNormCnn
from weatherproof.models.thumbnail import ThumbnailResNet
from weatherproof.models.weights import TrainedClassifier
from weatherproof.registry import get_built_in_entries, get_entry
from weatherproof.registry.entries import Adaptation
from weatherproof.runtime.cuda_graph import GraphedStep
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.gpus import lock_gpu
from weatherproof.runtime.machine import choose_engine, prepare_process
from weatherproof.schema.framing import Framing
from weatherproof.schema.jobs import Stream
from weatherproof.schema.settings import Compute
from weatherproof.schema.spec import Spec
from weatherproof.variation.fitted.context import FitContext
from weatherproof.variation.spectrum import Spectrum

HAS_GPU = torch.cuda.is_available()

slow = pytest.mark.skipif(not (HAS_GPU or os.environ.get("SLOW")), reason="needs a GPU or SLOW=1")
PRECISION = "bfloat16" if HAS_GPU else "float32"
EAGER = Engine("cuda:0", PRECISION)
REPLAYED = Engine("cuda:0", PRECISION, cuda_graphs=True)
SIX_EPOCHS = {"training": {"epochs": 6}}  # past the warm-up, with a short batch in each epoch


@pytest.fixture(autouse=True)
def provide_gpu():
    prepare_process()
    with nullcontext() if HAS_GPU else simulate_gpu():
        yield


@pytest.mark.parametrize("method", [*METHODS, "mixup", "cutmix", "dann", "coral"])
def test_step_does_not_synchronise(method):
    trainer, _ = make_trainer(method, engine=EAGER)
    indices = torch.arange(16, device="cuda:0")
    trainer.step(indices)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.step(indices)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def mark_slow(*values):
    return [pytest.param(value, marks=slow) for value in values]


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("study")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=[slow] * case.startswith("variations/"))
        for case in golden.CASES
        if not case.startswith("datasets/")
    ],
)
def test_jobs_of_every_component_run_on_gpu(case, study_directory):
    with golden.enter_study_directory(study_directory):
        plan, jobs = golden.plan_case(case, compute={"device": "cuda"})
        run_jobs(plan, jobs)
        engines = [job.read_record(job.address).get("engine") for job in jobs]
        norms = [sketch[0] for job in jobs for sketch in golden.sketch_output(job).values()]
    assert np.isfinite(norms).all()
    assert any(engine["device"] == "cuda:0" for engine in engines if engine)


@pytest.mark.parametrize("make_model", [*mark_slow(create_small_munit), create_small_overlay])
@pytest.mark.parametrize("method", METHODS)
def test_resumed_graph_training_matches_eager_classifier(method, make_model, tmp_path):
    def train_model(directory, engine, stop=None):
        torch.manual_seed(0)
        return run_training(
            tmp_path / directory, method, stop, engine=engine, variation=make_model(), **SIX_EPOCHS
        )

    eager, expected = train_model("eager", EAGER)
    with pytest.raises(UserError, match="Stopped after step 4"):
        train_model("replayed", REPLAYED, send_sigterm)
    replayed, outcome = train_model("replayed", REPLAYED)
    assert have_equal_weights(replayed, eager)
    assert outcome["passes"] == expected["passes"]
    assert isinstance(replayed.compute_gradients, GraphedStep) == (method != "augmix")


@pytest.mark.parametrize("method", ["self-training", "mda-self-training", "augmix-jsd"])
def test_method_with_custom_objective_resumes_exactly(method, tmp_path):
    with pytest.raises(UserError, match="Stopped after step 4"):
        run_training(tmp_path / "interrupted", method, send_sigterm, engine=REPLAYED, **SIX_EPOCHS)
    resumed, uninterrupted = (
        run_training(tmp_path / name, method, engine=REPLAYED, **SIX_EPOCHS)[0]
        for name in ("interrupted", "uninterrupted")
    )
    assert have_equal_weights(resumed, uninterrupted)


@pytest.mark.parametrize("method", ["mixup", "cutmix", "randaugment", "dann", "coral"])
def test_baseline_method_and_its_curves_match_under_resumed_graphs(method, tmp_path):
    eager, expected = run_training(tmp_path / "eager", method, engine=EAGER, **SIX_EPOCHS)
    with pytest.raises(UserError, match="Stopped after step 4"):
        run_training(tmp_path / "replayed", method, send_sigterm, engine=REPLAYED, **SIX_EPOCHS)
    replayed, outcome = run_training(tmp_path / "replayed", method, engine=REPLAYED, **SIX_EPOCHS)
    assert have_equal_weights(replayed, eager)
    assert isinstance(replayed.compute_gradients, GraphedStep) == (method in ("dann", "coral"))
    for actual_row, expected_row in zip(outcome["history"], expected["history"], strict=True):
        assert actual_row | {"seconds": 0} == expected_row | {"seconds": 0}


@pytest.mark.parametrize("is_resident", [True, False])
def test_fit_with_validation_changes_no_weight_and_restores_the_device(is_resident):
    class Unknown(list):
        """Its images count as random, so worker processes read them."""

    items = zip(SIGNS.images, SIGNS.labels, strict=True)
    dataset, networks = list(items) if is_resident else Unknown(items), []
    for validation in (None, SNOWY):
        torch.manual_seed(0)
        network = BatchNormCnn(14, 32, width=4, hidden=8)
        result = fit(
            network, dataset, "coral", target=SNOWY, validation=validation, epochs=9, batch_size=16
        )
        networks.append(network)
    assert result.engine.device != "cpu"
    assert next(network.parameters()).is_cpu
    assert have_equal_weights(*networks)


@pytest.mark.parametrize("optimiser", ["adamw", "sgd"])
@pytest.mark.parametrize("classifier", ["cnn", *mark_slow("resnet")])
def test_graphs_follow_learning_rate_schedule(classifier, optimiser, tmp_path):
    training = {"epochs": 6, "optimiser": optimiser, "schedule": "one-cycle"}
    eager, replayed = (
        run_training(tmp_path / name, classifier=classifier, engine=engine, training=training)[0]
        for name, engine in [("eager", EAGER), ("replayed", REPLAYED)]
    )
    assert isinstance(replayed.compute_gradients, GraphedStep)
    assert have_equal_weights(replayed, eager)


@pytest.mark.parametrize("make_model", [create_small_munit, create_small_overlay])
def test_resumed_graph_training_matches_eager_variation_model(make_model, tmp_path):
    with pytest.raises(UserError, match="Stopped after step 2"):
        run_fitting(tmp_path / "replayed", make_model, REPLAYED, 12, send_sigterm)
    replayed = run_fitting(tmp_path / "replayed", make_model, REPLAYED, 12)
    assert have_equal_weights(replayed, run_fitting(tmp_path / "eager", make_model, EAGER, 12))


@needs_compiler
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_compiled_graph_resumes_exactly_and_matches_eager_losses(tmp_path):
    def train_model(directory, compiled=True, stop=None):
        engine = Engine("cuda:0", compiled=compiled, cuda_graphs=compiled)
        training_options = {"epochs": 6, "rate": 0.1}
        trainer, outcome = run_training(
            tmp_path / directory, "mrat", stop, engine=engine, training=training_options
        )
        return trainer, [row["loss"] for row in outcome["history"]]

    with pytest.raises(UserError, match="Stopped after step 4"):
        train_model("interrupted", stop=send_sigterm)
    uninterrupted, losses = train_model("uninterrupted")
    assert have_equal_weights(train_model("interrupted")[0], uninterrupted)
    assert losses == pytest.approx(train_model("eager", compiled=False)[1], rel=0.01)


def test_gpu_lock_is_exclusive():
    with lock_gpu("cuda:0"), pytest.raises(TimeoutError):
        lock_gpu("cuda:0").acquire(blocking=False)


@pytest.mark.parametrize(("first", "then"), [(Engine(), REPLAYED), (REPLAYED, Engine())])
def test_checkpoint_resumes_on_another_device(first, then, tmp_path):
    with pytest.raises(UserError, match="Stopped after step 4"):
        run_training(tmp_path, "mat-fast", send_sigterm, engine=first, **SIX_EPOCHS)
    history = run_training(tmp_path, "mat-fast", engine=then, **SIX_EPOCHS)[1]["history"]
    assert [row["epoch"] for row in history] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("stream", [None, Stream(batch_size=16)])
@pytest.mark.parametrize("classifier", ["cnn-bn", "resnet"])
def test_logits_match_cpu(classifier, stream):
    def compute_logits(network):
        return predict_logits(BatchNorm(network, 16) if stream else network, SIGNS.images, stream)

    network = make_trainer("vanilla", classifier)[0].network
    assert np.allclose(compute_logits(network), compute_logits(network.cuda()), atol=1e-4)


def test_choose_engine_selects_gpu():
    engine = choose_engine(Compute())
    assert engine.device.startswith("cuda")
    assert engine.cuda_graphs


def make_spec(name):
    if not name:
        return None
    options = dict(create_tiny_config().make_spec(get_entry(Adaptation, name)).options)
    options |= {"optimiser": "sgd", "rate": 0.01} if "optimiser" in options else {}
    del options["batch_size"]
    return Spec(name=name, options=options)


@pytest.mark.parametrize("precision", ["float32", *mark_slow("bfloat16")])
@pytest.mark.parametrize("name", [None, "batchnorm", "tent", "eata", "sar", "zerosiam", "neo"])
def test_adapted_logits_match_cpu(name, precision):
    def compute_logits(device, precision):
        network = make_trainer("vanilla", "resnet")[0].network.eval()
        model = Model(network, SIGNS.classes, 0, precision, Compute(device=device))
        adapter, stream = model.build_adapter(make_spec(name), SIGNS), Stream(batch_size=14)
        return predict_logits(adapter, SIGNS.images, stream, 0, model.engine)

    tolerance = 1e-3 if precision == "float32" else 0.1
    assert np.allclose(
        compute_logits("cuda", precision), compute_logits("cpu", "float32"), atol=tolerance
    )


@pytest.mark.parametrize(
    "name", [None, *mark_slow("batchnorm", "tent", "roid", "cmf", "spa", "lame")]
)
def test_worker_processes_preserve_adapter_logits(name):
    signs = draw_signs("test", 64 * 12 + 10, 32, 0)
    files = [encode_image(image) for image in signs.images]

    def compute_logits(images):
        network = make_trainer("vanilla", "resnet")[0].network.eval()
        model = Model(network, signs.classes, 0, "float32", Compute())
        adapter = model.build_adapter(make_spec(name), signs)
        return predict_logits(adapter, images, Stream(batch_size=64), 0, model.engine)

    decoded = compute_logits(EncodedImages(signs.names, files.__getitem__))
    assert np.allclose(decoded, compute_logits(signs.images), atol=1e-4)


@pytest.mark.parametrize(
    "name", [name for name, entry in get_built_in_entries(Adaptation).items() if not entry.frozen]
)
def test_library_adapter_is_repeatable_on_the_network_device(name):
    adapter = adapt(make_trainer("vanilla", "resnet")[0].network.eval().cuda(), name)
    dataset = list(zip(SIGNS.images, SIGNS.labels, strict=True))
    (first, _), (second, _) = (predict_dataset(adapter, dataset, seed=0) for _ in range(2))
    assert next(adapter.parameters()).is_cuda
    assert np.isfinite(first).all()
    assert np.allclose(first, second, atol=1e-4)


def test_predicted_confidences_match_cpu(tmp_path):
    network = make_trainer("vanilla", "resnet")[0].network.eval()
    expected = 100 * torch.as_tensor(predict_logits(network, SIGNS.images)).softmax(1).amax(1)
    for index, image in enumerate(SIGNS.images):
        (tmp_path / f"{index}.png").write_bytes(encode_image(image))
    predictions = predict(
        TrainedClassifier(network, SIGNS.classes.tolist(), Framing(32), 0), [tmp_path]
    )
    assert [confidence for *_, confidence in predictions] == pytest.approx(expected, abs=0.02)


def test_spectrum_matches_cpu():
    model, images = Spectrum(), DeviceImages(SIGNS, "cpu")[:8]
    arguments = images, *model.draw(images)
    actual = model.cuda().decode(*(tensor.cuda() for tensor in arguments))
    assert torch.allclose(actual.cpu(), model.cpu().decode(*arguments), atol=1e-4)


@slow
@pytest.mark.parametrize("name", ["auto", "chain", "filter"])
def test_fitted_model_learns_darkening_and_supports_search(name, tmp_path):
    torch.manual_seed(0)
    dark = replace(SNOWY, images=SIGNS.images[:32] // 3)
    clean, site = (DeviceImages(images, "cuda:0") for images in (SIGNS, dark))
    model = create_variation(name, effort=0.3).cuda()
    model.fit(FitContext(clean, site, ThumbnailResNet(14, 32), EAGER))
    _, outcome = run_training(tmp_path, "mrat", engine=REPLAYED, variation=model)
    assert np.isfinite(outcome["history"][-1]["loss"])
    if name != "auto":  # whose probe learns nothing from an untrained judge
        code = model.encode(clean[:32])
        assert model.decode(code, *model.draw(code)).mean() < 0.7 * clean[:32].mean()
