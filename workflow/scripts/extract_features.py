"""Store a frozen backbone's features for one set of images, or for a corrupted copy of it."""

import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from weatherproof.data.image_set import ImageSet
from weatherproof.models.weights import load_classifier
from weatherproof.pipeline.job import Job, is_finished
from weatherproof.probes.backbone import build_backbone, extract_features
from weatherproof.probes.cache import FeatureCache
from weatherproof.probes.storage import save_features
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.files import read_json, read_optional_json
from weatherproof.runtime.gpus import lock_gpu
from weatherproof.runtime.machine import choose_engine
from weatherproof.schema.jobs import FeatureSettings
from weatherproof.variation.weights import load_variation


def list_stored_features(job: Job[FeatureSettings]) -> Iterator[tuple[Path, float]]:
    """Yield, oldest first, the results of the same backbone and code, with an image's seconds."""
    files = job.study_directory.parent.glob(f"*/{job.stage}/*/{job.output.name}")
    for file in sorted(files, key=os.path.getmtime):
        other = read_optional_json(file.with_name("job.json"))
        is_equivalent = other and other["inputs"]["pretrained"] == job.inputs["pretrained"]
        if is_equivalent and other["changes"] == job.changes and is_finished(file.parent):
            record = read_json(file.with_name("record.json"))
            yield file, record["seconds"] / record["images"]


def main(job: Job[FeatureSettings]) -> None:
    images, device = ImageSet.load(job.get_input_path("images")), choose_engine(job.compute).device
    network, _ = build_backbone(
        load_classifier(job.get_input_path("pretrained")), len(images.classes)
    )
    corrupt: nn.Module = nn.Identity()
    if "variation" in job.inputs:
        corrupt = load_variation(job.get_input_path("variation"), job.custom_classes)
        torch.manual_seed(job.settings.seed)
    cache, minutes = FeatureCache(list_stored_features(job)), job.compute.checkpoint_minutes
    with lock_gpu(device):
        features, digests, seconds = extract_features(
            network, images.images, corrupt, cache, device, job.directory, minutes
        )
    counts = {"images": len(images), "reused_images": cache.hit_count}
    job.write_record(seconds=seconds, engine=asdict(Engine(device)), **counts)
    save_features(job.output, images, features.numpy(), digests.numpy())
