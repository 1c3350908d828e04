"""Fill a Hugging Face cache with timm networks that have seeded random weights, for offline runs.

python -m benchmarks.random_hub CACHE_DIRECTORY NETWORK ...
"""

import json
import sys
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

REVISION = "0" * 40


def write_random_model(cache_directory: Path, name: str) -> None:
    """Write the files that `hf_hub_download` would cache for the repository `timm/<name>`."""
    torch.manual_seed(0)
    network = timm.create_model(name)
    repository = cache_directory / f"models--timm--{name}"
    snapshot = repository / "snapshots" / REVISION
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(REVISION)
    (snapshot / "config.json").write_text(json.dumps({"pretrained_cfg": network.pretrained_cfg}))
    save_file(network.state_dict(), snapshot / "model.safetensors")


if __name__ == "__main__":
    for network_name in sys.argv[2:]:
        write_random_model(Path(sys.argv[1]), network_name)
