"""A study's reports. Each stays in its job's directory, with its tables, figures and best model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from weatherproof.formatting import format_list
from weatherproof.pipeline.job import Job, is_finished
from weatherproof.runtime.files import read_optional_json


def get_page_path(directory: Path) -> Path:
    return directory / "public" / "report.html"


def list_reports(study: Path) -> list[Path]:
    """Return the directories of the finished reports, oldest first."""
    directories = (
        path
        for path in study.glob("reports/*/")
        if is_finished(path) and get_page_path(path).exists()
    )
    return sorted(directories, key=lambda directory: get_page_path(directory).stat().st_mtime)


def read_answer(directory: Path) -> str:
    file = get_page_path(directory).parent / "tables" / "answer.txt"
    return file.read_text(encoding="utf-8").strip() if file.exists() else ""


def describe_differences(directory: Path, report: Job[Any]) -> str:
    """Describe how the report in `directory` differs from `report`, to follow "the report"."""
    stored = (
        (read_optional_json(directory / "record.json") or {}).get("settings", {}).get("config", {})
    )
    current = report.settings.config.model_dump(mode="json")
    differences = list(_iterate_differences(stored, current))
    return f"with {format_list(differences)}" if differences else "from other code or data"


def _iterate_differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Yield `key=old value`. A setting that only one of two releases has is ignored."""
    if isinstance(old, dict) and isinstance(new, dict) and key != "sweep":
        has_user_keys = key.split(".")[0] in ("custom", "weights", "reads", "labels")
        for name in old | new if has_user_keys else filter(new.__contains__, old):
            yield from _iterate_differences(
                old.get(name), new.get(name), f"{key}.{name}".lstrip(".")
            )
    elif old != new:
        yield f"{key}={format_setting(old)}"


def format_setting(value: Any) -> str:
    """Format `value` in YAML's flow style."""
    if isinstance(value, list):
        return f"[{', '.join(map(format_setting, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {format_setting(item)}' for key, item in value.items())}}}"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )
