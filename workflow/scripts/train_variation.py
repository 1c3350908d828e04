"""Train a variation model to imitate one training condition."""

import logging
from dataclasses import asdict

import torch

from weatherproof.data.image_set import ImageSet
from weatherproof.data.split import ValidationSplit, remove_labels
from weatherproof.data.tensors import DeviceImages
from weatherproof.models.weights import load_classifier
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.migrations.format1_checkpoints import rename_learner_keys
from weatherproof.registry import build_component
from weatherproof.registry.entries import VariationModel
from weatherproof.runtime.engine import Engine
from weatherproof.runtime.gpus import lock_gpu
from weatherproof.runtime.machine import run_with_resumable_engine
from weatherproof.schema.jobs import VariationSettings
from weatherproof.variation.fitted.context import FitContext
from weatherproof.variation.fitted.loop import fit_resumably
from weatherproof.variation.loop import train_learner
from weatherproof.variation.weights import save_variation


def main(job: Job[VariationSettings]) -> None:
    settings, checkpoint_minutes = job.settings, job.compute.checkpoint_minutes
    split = ValidationSplit(ImageSet.load(job.get_input_path("clean")), settings.validation)
    corrupted = remove_labels(split.load_training_sets(job.list_input_paths("corrupted")))

    def train_model(engine: Engine) -> None:
        torch.manual_seed(settings.seed)
        model, seconds = build_component(VariationModel, settings.variation), 0.0
        domains = (DeviceImages(split.clean, engine.device), DeviceImages(corrupted, engine.device))
        with lock_gpu(engine.device):
            if "judge" in job.inputs:
                reference = load_classifier(job.get_input_path("judge")).network
                seconds = fit_resumably(
                    model, FitContext(*domains, reference, engine), job.directory
                )
            elif (learner := model.learner()) is not None:
                learner.register_load_state_dict_pre_hook(rename_learner_keys)
                seconds = train_learner(
                    learner, engine, domains, settings.iterations, job.directory, checkpoint_minutes
                )
        if model.warning:
            logging.getLogger("weatherproof").warning("%s", model.warning)
        job.write_record(engine=asdict(engine), seconds=seconds)
        save_variation(job.output, model, settings.variation)

    run_with_resumable_engine(
        train_model,
        job.directory,
        job.compute.model_copy(update={"compile": False}),
        job.cost.seconds,
    )
