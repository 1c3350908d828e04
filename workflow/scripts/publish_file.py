"""Put one file of a finished report at its fixed path, for a rule that takes it as input."""

from typing import Any

from weatherproof.pipeline.job import Job
from weatherproof.pipeline.store.publishing import publish_file


def main(report: Job[Any], name: str) -> None:
    publish_file(report, name)
