"""Write the study's report from its tables and figures."""

from weatherproof.pipeline.job import Job
from weatherproof.pipeline.stages import ReportSettings
from weatherproof.pipeline.store.publishing import get_public_directory, include_input_files
from weatherproof.report.page import render_study_page
from weatherproof.runtime.files import write_text


def main(job: Job[ReportSettings]) -> None:
    for role in ("tables", "figures"):
        include_input_files(job, role)
    write_text(
        get_public_directory(job) / "report.html", render_study_page(job, get_public_directory(job))
    )
    job.write_record()
