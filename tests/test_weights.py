"""Loading untrusted weights files."""

import json

import pytest
import torch
from safetensors.torch import save_file

from support import SIGNS, encode_image, have_equal_weights
from weatherproof import cli, load_classifier, load_variation
from weatherproof.errors import UserError
from weatherproof.models.cnn import Cnn

NETWORK = Cnn(2, 16, 2, 4)
CNN = {"name": "cnn", "options": {"width": 2, "hidden": 4}}


def write_weights(directory, **header):
    header = {"format": 1, "classes": ["a", "b"], "size": 16, "seed": 0, **header}
    save_file(
        NETWORK.state_dict(),
        directory / "weights.safetensors",
        {"weatherproof": json.dumps(header)},
    )
    return directory


def test_built_in_network_loads_without_allow(tmp_path):
    assert have_equal_weights(
        load_classifier(write_weights(tmp_path, classifier=CNN)).network, NETWORK
    )


def test_header_cannot_run_commands(tmp_path):
    command = f"touch {tmp_path / 'ran'}"
    write_weights(tmp_path, variation={"name": "os:system", "options": {"command": command}})
    with pytest.raises(UserError, match="'os:system', which is not built in"):
        load_variation(tmp_path, allow="my_os:system_of_mine")
    write_weights(
        tmp_path, classifier={"name": "snakemake.shell:shell", "options": {"cmd": command}}
    )
    (tmp_path / "a.png").write_bytes(encode_image(SIGNS.images[0]))
    with pytest.raises(SystemExit, match="--allow"):
        cli.main(["predict", str(tmp_path), str(tmp_path / "a.png")])
    assert not (tmp_path / "ran").exists()


def test_module_is_imported_only_if_allowed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").write_text(
        "open('ran', 'w').close()\nfrom weatherproof.models.cnn import Cnn"
    )
    write_weights(tmp_path, classifier=CNN | {"name": "theirs:Cnn"})
    with pytest.raises(UserError, match=r"allow=\['theirs:Cnn'\]"):
        load_classifier(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert have_equal_weights(load_classifier(tmp_path, ["theirs:Cnn"]).network, NETWORK)


@pytest.mark.parametrize(
    "header",
    [
        {"classifier": {"name": "cnn", "options": {"width": 10**9, "hidden": 4}}},
        {
            "classifier": {"name": "cnn", "options": {"width": 60_000, "hidden": 60_000}},
            "size": 512,
        },
        {"classifier": {"name": "cnn", "options": {"width": 2, "hidden": 4, "device": "x"}}},
        {"classifier": {"name": "cnn", "options": {"width": [2]}}},
        {"classifier": {"name": "cnn", "options": {}}},
        {"classifier": {"name": "nothing", "options": {}}},
        {"classifier": {"name": "timm/resnet152", "options": {}}},
        {"classifier": {"name": "timm/resnet18", "options": {"file": "weights.safetensors"}}},
        {"classifier": {"name": "timm/hf-hub:a/b", "options": {}}},
        {"classifier": CNN, "size": 10**6},
        {"classifier": CNN, "classes": ["a"] * 1000},
        {"classifier": CNN, "classes": 2},
        {"classifier": CNN, "format": "1"},
        {"classifier": "cnn"},
        {"variation": {"name": "munit", "options": {"blocks": 10**9}}},
        {
            "variation": {
                "name": "overlay",
                "options": {"width": 60_000, "batch_size": 1, "rate": 1},
            }
        },
    ],
    ids=str,
)
def test_invalid_header_raises_before_allocation(header, tmp_path):
    load = load_variation if "variation" in header else load_classifier
    state = torch.get_rng_state()
    with pytest.raises(UserError, match=str(tmp_path.name)[:20]):
        load(write_weights(tmp_path, **header))
    assert torch.equal(torch.get_rng_state(), state)  # so no weights were initialised
