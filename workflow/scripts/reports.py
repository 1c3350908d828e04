"""List the study's reports, and how each differs from the one that this config makes."""

import textwrap
import time

from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.stages import Invocation
from weatherproof.pipeline.store import reports
from weatherproof.pipeline.store.publishing import find_published_report


def main(invocation: Invocation) -> None:
    current_report, study = Plan(invocation.config).report, invocation.config.directory
    for directory in (directories := reports.list_reports(study)):
        page = reports.get_page_path(directory)
        date = time.strftime("%Y-%m-%d %H:%M", time.localtime(page.stat().st_mtime))
        origin = (
            "of this config"
            if directory == current_report.directory
            else reports.describe_differences(directory, current_report)
        )
        location = f", now at {study / page.name}" * (
            directory == find_published_report(current_report)
        )
        print(f"{date}  The report {origin}{location}")
        print(
            textwrap.indent(f"{page}\n{reports.read_answer(directory)}".strip(), "    "), end="\n\n"
        )
    if not directories:
        print(f"The study {study.name} has no report yet. For another study, pass its config.")
