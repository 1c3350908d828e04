"""The scripts of docs/library.md run as they are printed."""

import re

import numpy as np
import pytest
from PIL import Image

from support import ROOT


def test_scripts_run_in_order_without_a_study_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for split in ("train", "test", "train-site", "test-site"):
        for name, colour in {"blue": (0, 0, 200), "red": (200, 0, 0)}.items():
            (directory := tmp_path / "photos" / split / name).mkdir(parents=True)
            for index in range(3):
                pixels = rng.integers(0, 56, (20, 24, 3)) + colour
                Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    namespace = {"__name__": "script"}
    manual = (ROOT / "docs/library.md").read_text()
    for script in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(script, namespace)
    is_correct = [namespace["network"](x[None]).argmax() == y for x, y in namespace["test"]]
    assert namespace["evaluation"].accuracy == pytest.approx(100 * np.mean(is_correct))
    assert namespace["logits"].shape == (6, 1000)
    assert {path.name for path in tmp_path.iterdir()} == {"photos", "runs"}
    assert list(tmp_path.glob("runs/mixup/tensorboard/events.out.tfevents.*"))
