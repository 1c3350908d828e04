"""Fit a linear head to stored features, and store it with its backbone as an ordinary model."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn import functional as F

from weatherproof.data.split import ValidationSplit, remove_labels
from weatherproof.evaluation.reference import Embedding, Reference
from weatherproof.models.weights import TrainedClassifier, load_classifier
from weatherproof.pipeline.job import Job
from weatherproof.probes.backbone import POOLING_WEIGHTS, build_backbone
from weatherproof.probes.linear import Samples
from weatherproof.probes.logistic import Head
from weatherproof.probes.storage import HEAD_FILE, load_features
from weatherproof.registry import build_component
from weatherproof.registry.entries import TrainingMethod
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.files import write_atomically
from weatherproof.schema.jobs import ProbeSettings


def load_target(split: ValidationSplit, files: list[Path]) -> Samples:
    """Only a partly labelled set's labels are trained on. A benchmark's stay hidden."""
    sets = [
        x if x.is_partly_labelled else remove_labels(x) for x in map(split.load_training, files)
    ]
    return Samples.from_sets(*sets)


def summarise_domains(
    head: Head, source: Samples, target: Samples | None, split: ValidationSplit
) -> Reference:
    domains = [Embedding(head(x.features), x.features) for x in (source, target) if x]
    features, labels = Samples.from_sets(split.clean_validation)
    # A regularised logistic regression is close to calibrated.
    return Reference.from_embeddings(domains, (head(features), labels), temperature=1)


def main(job: Job[ProbeSettings]) -> None:
    split = ValidationSplit(
        load_features(job.get_input_path("clean")), job.settings.validation, load_features
    )
    source, classes = Samples.from_sets(split.clean), split.clean.classes.tolist()
    pretrained = load_classifier(job.get_input_path("pretrained"))
    network, spec = build_backbone(pretrained, len(classes))
    arguments: dict[str, Any] = {"class_count": len(classes)}
    if network.pools_patches:
        arguments["block_weights"] = POOLING_WEIGHTS
    if "corrupted" in job.inputs:
        arguments["target"] = load_target(split, job.list_input_paths("corrupted"))
    if "generated" in job.inputs:
        generated = ValidationSplit(
            load_features(job.get_input_path("generated")), job.settings.validation
        ).clean
        arguments["generated"] = Samples.from_sets(generated).features

    start_time = time.perf_counter()
    head = build_component(TrainingMethod, job.settings.method, source, **arguments)
    seconds = time.perf_counter() - start_time
    for role in ("clean", "corrupted", "generated"):
        seconds += sum(job.read_record(address)["seconds"] for address in job.inputs.get(role, []))
    loss = F.cross_entropy(head(source.features), source.labels).item()
    history = [{"epoch": 1, "steps": 1, "seconds": seconds, "loss": loss}]

    with write_atomically(job.directory / HEAD_FILE) as temporary_path:
        np.savez(temporary_path, weight=head.weight.numpy(), bias=head.bias.numpy())
    class_counts = split.clean.count_by_class()
    job.write_record(engine=asdict(Engine()), class_counts=class_counts, history=history)
    network.set_head(*head)
    reference = summarise_domains(head, source, arguments.get("target"), split).encode()
    trained = TrainedClassifier(network, classes, pretrained.framing, 0, reference=reference)
    trained.save(job.output, spec)
