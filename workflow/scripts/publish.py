"""Copy a finished page, with its tables and figures, to the study's fixed paths."""

from typing import Any

from weatherproof.pipeline.job import Job
from weatherproof.pipeline.store.publishing import publish_page


def main(page: Job[Any]) -> None:
    publish_page(page)
