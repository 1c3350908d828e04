"""Write the selected model's weights to `best/`, with the reason for the selection."""

import json
import shutil
from pathlib import Path

from weatherproof.analysis.answer import Answer
from weatherproof.analysis.naming import RUN_KEYS
from weatherproof.pipeline.job import Job, get_output_path
from weatherproof.pipeline.stages import ReportSettings
from weatherproof.runtime.files import copy_file, write_atomically, write_json


def write_best_model(answer: Answer, summary: Job[ReportSettings], output_directory: Path) -> None:
    """Write `weights.safetensors` and `choice.json` of `answer.saved` to `output_directory`."""
    rows = answer.select_chosen_rows(answer.question.evidence)
    (row,) = rows.astype(object).where(rows.notna(), None).to_dict("records")
    test_accuracies = (
        answer.select_chosen_rows(answer.question.test).query("split == 'test'").accuracy
    )
    source = get_output_path(summary.study_directory / row["model"])
    if answer.temperature == 1:
        copy_file(source, output_directory / "weights.safetensors")
    else:
        copy_with_temperature(source, output_directory / "weights.safetensors", answer.temperature)
    choice = {key: row[key] for key in ("run", "model", *RUN_KEYS, "corruption")} | {
        "adaptation": row["way"],
        "swept": {key: row[key] for key in summary.settings.runs[0].swept if row[key] != ""},
        "basis": answer.question.basis,
        "rule": answer.rule,
        "temperature": answer.temperature,
        "validation_accuracy": row["accuracy"],
        "test_accuracy": test_accuracies.iloc[0] if len(test_accuracies) else None,
        "warnings": [text for role, text in answer.list_sentences() if role == "warning"],
    }
    write_json(output_directory / "choice.json", choice)


def copy_with_temperature(source: Path, path: Path, temperature: float) -> None:
    """Copy a weights file, adding `temperature` to its header. safetensors itself would need torch
    for that, and would hold all the weights in memory."""
    with source.open("rb") as original, write_atomically(path) as temporary_path:
        header = json.loads(original.read(int.from_bytes(original.read(8), "little")))
        description = json.loads(header["__metadata__"]["weatherproof"])
        description["temperature"] = temperature
        header["__metadata__"]["weatherproof"] = json.dumps(description, sort_keys=True)
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)  # aligns the tensors
        with temporary_path.open("wb") as copy:
            copy.write(len(text).to_bytes(8, "little") + text)
            shutil.copyfileobj(original, copy)
