"""Which weights a pretrained network starts from: a user's file, or a pinned one of the hub."""

import re
from pathlib import Path
from typing import NamedTuple

from weatherproof.errors import UserError
from weatherproof.runtime.files import get_cached, hash_file, read_optional_json, write_json
from weatherproof.runtime.locks import hold_lock
from weatherproof.schema.weights import HUB_FILE

PINS_FILE = "checkpoints.json"  # in results/<study>/


class HubCheckpoint(NamedTuple):
    sha256: str
    revision: str | None  # the commit on Hugging Face; release 0.2 did not record it


def is_sha256(value: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{64}", value or ""))


def resolve_checkpoint(study_directory: Path, name: str) -> HubCheckpoint:
    """Return the checkpoint that the study has pinned or, if it has none, the hub's current one."""
    return _read_pin(study_directory, name) or _find_current_checkpoint(name)


def pin_checkpoint(study_directory: Path, name: str, checkpoint: HubCheckpoint) -> None:
    file = study_directory / PINS_FILE
    with hold_lock(study_directory / ".checkpoints.lock"):
        write_json(file, (read_optional_json(file) or {}) | {name: checkpoint._asdict()})


def _read_pin(study_directory: Path, name: str) -> HubCheckpoint | None:
    if pin := (read_optional_json(study_directory / PINS_FILE) or {}).get(name):
        return HubCheckpoint(pin["sha256"], pin.get("revision"))
    # A network that release 0.2 or another study fetched is pinned by its record alone.
    files = study_directory.glob("pretrained/*/record.json")
    for file in sorted(files, key=lambda file: file.stat().st_mtime, reverse=True):
        record = read_optional_json(file) or {}
        settings = record.get("settings", {})
        if is_sha256(settings.get("weights")) and settings["classifier"]["name"] == name:
            return HubCheckpoint(settings["weights"], record.get("revision"))
    return None


def _find_current_checkpoint(name: str) -> HubCheckpoint:
    """Prefer Hugging Face's local cache, which timm also fills, so that planning works offline."""
    import huggingface_hub as hub

    def query_hub() -> HubCheckpoint:
        try:
            metadata = hub.get_hf_file_metadata(hub.hf_hub_url(name, HUB_FILE))
        except Exception as error:  # the hub's errors differ between its versions and transports
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"classifiers: cannot get {name} from Hugging Face: {cause}\n"
                f"To use a local checkpoint, set weights: {{{name}: FILE}}."
            ) from error
        return HubCheckpoint(str(metadata.etag), metadata.commit_hash)

    if isinstance(cached := hub.try_to_load_from_cache(name, HUB_FILE), str):
        file = Path(cached)
        sha256 = get_cached("sha256", [file], lambda: hash_file(file))
        return HubCheckpoint(sha256, file.parent.name)
    return HubCheckpoint(*get_cached(["hub checkpoint", name], [], query_hub))
