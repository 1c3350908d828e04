"""Write the study's tables, its answer and its best model."""

from weatherproof.analysis import best_model, caveats, sweeps
from weatherproof.analysis.abstention import tabulate_abstention
from weatherproof.analysis.answer import summarise_answers
from weatherproof.analysis.by_corruption import tabulate_by_corruption
from weatherproof.analysis.collect import collect_tables
from weatherproof.analysis.derive import answer_questions, derive_tables
from weatherproof.analysis.display_names import DisplayNames
from weatherproof.analysis.latex_tables import write_latex_tables
from weatherproof.analysis.misclassifications import collect_misclassifications
from weatherproof.analysis.tables import write_tables
from weatherproof.pipeline.job import Job
from weatherproof.pipeline.stages import ReportSettings
from weatherproof.pipeline.store.publishing import get_public_directory
from weatherproof.runtime.files import write_text


def main(job: Job[ReportSettings]) -> None:
    config = job.settings.config
    tables = collect_tables(job)
    output_directory = get_public_directory(job) / "tables"
    answers = answer_questions(tables, job.settings)
    tables |= derive_tables(tables, answers, job.settings)
    tables |= tabulate_abstention(answers, job.study_directory)
    if len(tables["metrics"]):
        tables["accuracy"] = tabulate_by_corruption(tables["metrics"])
    faults = list(caveats.list_faults(tables, config))
    limits = [*job.settings.remarks, *caveats.list_limitations(tables, config)]
    if tables["validation"].empty:
        del tables["validation"]
    published = DisplayNames(tables).restore_adaptations(tables)
    write_tables(output_directory, published, faults + limits)
    write_latex_tables(output_directory, published)
    lines = [*summarise_answers(answers), *sweeps.describe_best_values(tables)]
    write_text(output_directory / "answer.txt", "".join(f"{line}\n" for line in lines))
    for result in answers:
        if result.saved:
            best_model.write_best_model(
                result, job, get_public_directory(job) / result.best_directory
            )
    misclassifications = {
        result.question.name: collect_misclassifications(result, job) for result in answers
    }
    job.write_record(faults=faults, limits=limits, mistakes=misclassifications)
