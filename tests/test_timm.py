"""timm's architectures: input sizes, heads, preprocessing and names. The weights are random."""

import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support import ROOT, SIGNS, create_tiny_config
from weatherproof import load_classifier
from weatherproof.config.checks import list_network_notices
from weatherproof.config.networks import get_classifier_spec, get_framing, get_traits
from weatherproof.errors import UserError
from weatherproof.models.pretrained import Timm
from weatherproof.models.weights import TrainedClassifier
from weatherproof.pipeline.plan import costs
from weatherproof.pipeline.plan.models import get_run_settings
from weatherproof.registry.entries import Classifier
from weatherproof.schema.framing import Framing
from weatherproof.schema.jobs import PretrainedSettings
from weatherproof.schema.spec import Spec
from weatherproof.training.fine_tuning import load_backbone

VIT = "timm/test_vit.r160_in1k"


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        (VIT, "auto", {}),
        (VIT, 160, {}),
        (VIT, 64, {"input_size": 64}),
        (VIT, 50, {"input_size": 64}),
        (VIT, 192, {"input_size": 192}),
        ("timm/test_resnet.r160_in1k", 50, {}),
        ("timm/resmlp_12_224.fb_in1k", 200, {}),  # its weights fit 196 patches only
    ],
)
def test_input_size_is_the_nearest_supported_size(name, size, expected):
    config = create_tiny_config(classifiers=[name], dataset={"size": size})
    assert get_classifier_spec(config, name).options == expected


def test_position_embedding_is_resampled_as_timm_resamples_it():
    stored, resized = Timm(VIT, 5, 160), Timm(VIT, 3, 64, input_size=64)
    (new_layer,) = load_backbone(resized, stored.state_dict())
    expected = timm.layers.resample_abs_pos_embed(stored.body.pos_embed, [4, 4])
    assert new_layer is resized.body.head
    assert torch.equal(resized.body.pos_embed, expected)


def test_stored_model_without_input_size_still_upsamples(tmp_path):
    network, images = Timm(VIT, 2, 64).eval(), torch.rand(2, 3, 64, 64)
    trained = TrainedClassifier(network, ["a", "b"], Framing(64), 0)
    trained.save(tmp_path / "weights.safetensors", Spec(name=VIT, options={}))
    upsampled = torch.nn.functional.interpolate(images, 160, mode="bicubic", antialias=True)
    expected = network.body((upsampled - 0.5) / 0.5)
    torch.testing.assert_close(load_classifier(tmp_path).network(images), expected)


@pytest.mark.parametrize(
    ("name", "class_count", "size"),
    [
        ("test_vit", 0, 32),
        ("deit_tiny_distilled_patch16_224", 4, 32),
        ("levit_128s", 2, 64),  # two heads, each after a batch norm
        ("crossvit_tiny_240", 4, 240),  # two heads of different widths
        ("dla46_c", 2, 32),  # a convolution
    ],
)
def test_set_head_makes_logits_affine_in_features(name, class_count, size):
    torch.manual_seed(0)
    network, images = Timm(name, class_count, size, size).eval(), torch.rand(2, 3, size, size)
    with torch.no_grad():
        features = network.extract_features(images)
        weight, bias = torch.randn(4, features.shape[1]), torch.randn(4)
        network.set_head(weight, bias)
        with torch.device("meta"):
            rebuilt = Timm(name, 4, size, size).eval()
        rebuilt.load_state_dict(network.state_dict(), assign=True)
        torch.testing.assert_close(network(images), features @ weight.T + bias, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="weight has shape"):
        network.set_head(weight[:, 1:], bias)


@pytest.mark.parametrize(
    "name",
    [
        "tf_efficientnetv2_b3.in21k_ft_in1k",  # squash
        "deepseek_vit_412m.deepseek_v4_1_flash",  # border
        "volo_d4_448.sail_in1k",  # crop_pct above 1
    ],
)
def test_framing_gives_the_pixels_of_timms_transform(name):
    config = timm.data.resolve_data_config(pretrained_cfg=vars(timm.get_pretrained_cfg(name)))
    config["input_size"] = (3, 37, 37)
    transform = timm.data.create_transform(**config, normalize=False)
    framing = get_framing(create_tiny_config(dataset={"size": 37}), f"timm/{name}")

    @given(st.integers(8, 90), st.integers(8, 90))
    def compare_pixels(width, height):
        image = Image.fromarray(SIGNS.images[0]).resize((width, height))
        assert np.array_equal(framing.apply(image), transform(image).permute(1, 2, 0))

    compare_pixels()


def test_unaffected_networks_keep_the_settings_of_release_0_2():
    config, spec = create_tiny_config(), Spec(name=VIT, options={})
    settings = PretrainedSettings(classifier=spec, framing=get_framing(config, VIT), weights=None)
    assert settings.model_dump(mode="json")["framing"] == [160, 0.95, "bicubic", None]
    plain, distilled = (
        get_run_settings(config, name, "vanilla", 0).model_dump()
        for name in (VIT, "timm/deit_tiny_distilled_patch16_224.fb_in1k")
    )
    assert set(plain) == {"validation", "classifier", "method", "training", "seed", "precision"}
    assert set(distilled) - set(plain) == {"fits_complex_head"}


def test_memory_estimate_follows_the_input_size():
    native, resized = (
        costs.estimate_pass_cost(Classifier, Spec(name=VIT, options=options), 32).megabytes
        for options in ({}, {"input_size": 32})
    )
    assert native == costs.estimate_pass_cost(Classifier, Spec(name=VIT, options={}), 160).megabytes
    assert native > 10 * resized


def test_network_without_norm_layers_is_evaluated_without_tent():
    name = "timm/test_nfnet.r160_in1k"
    config = create_tiny_config(classifiers=[name], evaluation={"adaptations": ["tent"]})
    assert not get_traits(config, name).affine_norm
    assert f"{name} lacks the norm layers for tent" in next(list_network_notices(config))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("resnet18.tv_in1k", "resnet18.tv_in1k"),
        ("hf-hub:timm/resnet18.tv_in1k", "resnet18.tv_in1k"),
        ("timm/resnet18.tv-in1k", "resnet18.tv_in1k"),
        ("timm/resnet18", "resnet18.a1_in1k"),
        ("ResNet50", "resnet50.a1_in1k"),
        ("timm/vit_smal_patch14_dinov2", "vit_small_patch14_dinov2.lvd142m"),
    ],
)
def test_error_suggests_a_name_that_timm_lists(text, expected):
    with pytest.raises(UserError, match=f"written timm/{expected} "):
        create_tiny_config(classifiers=[text])


def test_second_plan_imports_no_torch():
    create_tiny_config(classifiers=[VIT], dataset={"size": 64})
    program = (
        "import sys; from weatherproof.config.loading import load_config\n"
        "from weatherproof.pipeline.plan.models import get_run_settings\n"
        f"config = load_config({{'classifiers': ['{VIT}'], 'dataset': {{'size': 64}}}})\n"
        f"get_run_settings(config, '{VIT}', 'vanilla', 0); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("method", ["linear-probe", "adapted-probe"])
@pytest.mark.parametrize("classifier", ["cnn", "examples.network:Perceptron"])
def test_probe_method_is_refused_for_a_non_timm_network(method, classifier):
    with pytest.raises(UserError, match=f"{method} needs a timm/NAME .* {classifier} is not"):
        create_tiny_config(methods=[method], classifiers=[VIT, classifier])
