"""A timm model is evaluated as timm evaluates it, fine-tuned and exported.

`TIMM_FAMILIES=all` runs one model of each of 20 families. The weights are seeded random ones.
"""

import os

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from staged import run_stages

from support import SIGNS, create_tiny_config, encode_image, write_files
from weatherproof import load_classifier
from weatherproof.data.image_set import ImageSet
from weatherproof.deployment.export import export
from weatherproof.pipeline.plan.study import Plan

QUICK_MODELS = ["test_vit.r160_in1k", "test_nfnet.r160_in1k"]
OTHER_MODELS = [
    "resnet10t.c3_in1k",
    "convnext_atto.d2_in1k",
    "tf_efficientnetv2_b3.in21k_ft_in1k",  # the smallest with crop_mode squash
    "mobilenetv3_small_050.lamb_in1k",
    "regnetx_002.pycls_in1k",
    "densenet121.ra_in1k",
    "dla46_c.in1k",
    "ghostnet_100.in1k",
    "deit_tiny_distilled_patch16_224.fb_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "levit_128s.fb_dist_in1k",
    "crossvit_tiny_240.in1k",
    "pit_ti_distilled_224.in1k",
    "mobilevit_xxs.cvnets_in1k",
    "repvit_m0_9.dist_300e_in1k",
    "resmlp_12_224.fb_in1k",
    "poolformer_s12.sail_in1k",
    "eva02_tiny_patch14_224.mim_in22k",
]
MODELS = QUICK_MODELS + OTHER_MODELS * (os.environ.get("TIMM_FAMILIES") == "all")
IMAGES = [Image.fromarray(x).resize((301, 200 + 50 * i)) for i, x in enumerate(SIGNS.images[:8])]


def create_reference(name):
    """Return timm's model with non-zero parameters and calibrated batch norm, and its transform."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=2)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
        torch.optim.swa_utils.update_bn([torch.stack([transform(x) for x in IMAGES])], model)
    return model.eval(), transform


@pytest.mark.parametrize("name", MODELS)
def test_model_matches_timm_and_fine_tunes_and_exports(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, transform = create_reference(name)
    torch.save(model.state_dict(), "weights.pt")
    directories = ["test/a", "test/b", "test-mud-5/a", "test-mud-5/b", *["train/a", "train/b"] * 2]
    files = {f"{x}/{index}.png": encode_image(IMAGES[index]) for index, x in enumerate(directories)}
    config = create_tiny_config(
        dataset={"kind": "folder", "path": str(write_files(tmp_path / "images", files))}
        | {"validation": 0},
        corruptions=["mud"],
        classifiers=[f"timm/{name}"],
        weights={f"timm/{name}": "weights.pt"},
        methods=["pretrained", "vanilla"],
        training={"epochs": 1, "batch_size": 4},
        compute={"precision": "float32"},
    )
    plan = Plan(config)
    clean, *_, tuned_scores = run_stages(plan, "evaluations")

    pixels = ImageSet.load(clean.get_input_path("sets")).images[:]
    unnormalised = timm.data.create_transform(
        **timm.data.resolve_model_data_config(model), normalize=False
    )
    assert np.array_equal(pixels, [unnormalised(x).permute(1, 2, 0) for x in IMAGES[:2]])
    with torch.no_grad():
        expected = model(torch.stack([transform(x) for x in IMAGES[:2]])).numpy()
    error = np.abs(np.load(clean.output)["logits_0"] - expected).max()
    assert error < 1e-4 * max(1, np.abs(expected).max())
    assert error < 0.01 * np.abs(expected[0] - expected[1]).max()

    (run,) = plan.list_stage_jobs("runs")
    tuned = load_classifier(run.output)
    assert not torch.equal(next(tuned.network.parameters()), next(model.parameters()))
    assert np.isfinite(np.load(tuned_scores.output)["logits_5"]).all()
    difference = export(tuned, tmp_path / "model.onnx").logit_error  # raises if it is large
    print(f"{name}: logit error {error:.1e}, export difference {difference:.1e}")
