"""A method that tests can slow down, so that they can interrupt it during training."""

import time
from pathlib import Path

import torch

from weatherproof import Method


class Slow(Method):
    def counterpart(self, batch):
        with Path("steps").open("a") as steps:
            steps.write(".")
        if Path("slowly").exists():
            time.sleep(0.5)
        return batch.images + 0.1 * torch.randn_like(batch.images)
