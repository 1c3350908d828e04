"""Write a page of the variation models' samples and diagnostics alone."""

from weatherproof.pipeline.job import Job
from weatherproof.pipeline.stages import ReportSettings
from weatherproof.pipeline.store.publishing import get_public_directory
from weatherproof.report.page import render_variations_page
from weatherproof.runtime.files import write_text


def main(job: Job[ReportSettings]) -> None:
    write_text(get_public_directory(job) / "variations.html", render_variations_page(job))
    job.write_record()
