"""Draw the study's figures from its tables."""

from weatherproof.analysis.tables import read_tables
from weatherproof.config.settings import Report
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.store.publishing import get_public_directory
from weatherproof.report.gallery import save_figures


def main(job: Job[Report]) -> None:
    tables = read_tables(get_public_directory(job, "tables") / "tables")
    save_figures(tables, get_public_directory(job) / "figures", job.settings.style)
    job.write_record()
