"""A run's terminal output: the job summary, progress, and the results or failures.

Snakemake's own per-job log stays in its log file. `--verbose` or `-p` also prints it.
"""

import os
import shlex
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from weatherproof.formatting import format_count
from weatherproof.pipeline import log_relay
from weatherproof.pipeline.job import Job, is_finished
from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.snakemake.eta import estimate_eta
from weatherproof.pipeline.snakemake.internals import JobFailure, SnakemakeAdapter
from weatherproof.pipeline.snakemake.resources import Machine
from weatherproof.pipeline.stages import STAGES
from weatherproof.pipeline.store import reports
from weatherproof.pipeline.store.publishing import find_published_report, list_published_files
from weatherproof.runtime.progress import format_duration

STAGE_NOUNS = {name: stage.noun for name, stage in STAGES.items() if stage.noun}
MIN_PROGRESS_SECONDS, MAX_PROGRESS_SECONDS = 30, 600  # between progress lines
MAX_REPEATS = 3  # of one message from several jobs
UNKNOWN_FAILURE_MESSAGE = (
    "It logged no error, as when the system kills a job for lack of memory. "
    "If so, lower --cores or a batch_size."
)


class Terminal:
    def __init__(self, snakemake: SnakemakeAdapter, plan: Plan, message_directory: Path) -> None:
        self.snakemake, self.plan, self.log_info = snakemake, plan, snakemake.log_info
        self.message_directory = message_directory
        self.is_brief, self.is_interrupted = snakemake.filter_default_log(), False
        self.start_time, self.previous_report = time.monotonic(), find_published_report(plan.report)
        self.errors: dict[str, log_relay.LogMessage] = {}  # each job's last error, by log path
        self.seen_errors: set[log_relay.LogMessage] = set()  # those that ended an attempt
        self.failures: list[log_relay.LogMessage] = []
        self.repeat_counts: Counter[str] = Counter()
        self.lock, self.closed_event = threading.RLock(), threading.Event()

    def start(self, pending: list[Job[Any]], machine: Machine, device: str | None) -> None:
        if self.is_brief:
            self.message_directory.mkdir()
            os.environ[log_relay.DIRECTORY_VARIABLE] = str(self.message_directory.absolute())
            self.snakemake.add_failure_handler(self._handle_failure)
        if pending:
            _, remaining_seconds = estimate_eta(self.plan.index.jobs.values(), pending, machine)
            job_counts = _format_job_counts(pending)
            self.log_info(f"Study {self.plan.config.study}: {job_counts}. Device: {device}.")
            download = ", after the download" * ("download" in self.snakemake.get_rule_names())
            hint = " `snakemake estimate` measures it." * (remaining_seconds > MAX_PROGRESS_SECONDS)
            self.log_info(
                f"Roughly {format_duration(remaining_seconds, 0)} {machine}{download}.{hint}"
            )
        threading.Thread(
            target=self._monitor_progress, args=[pending, machine], daemon=True
        ).start()

    def mark_interrupted(self) -> None:
        self.is_interrupted = True

    def report_idle(self) -> None:
        self._close([*["Nothing to be done."] * self.is_brief, *self._describe_results()])

    def report_success(self, has_run_jobs: bool) -> None:
        summary = f"Finished in {format_duration(time.monotonic() - self.start_time)}."
        self._close([*[summary] * has_run_jobs, *self._describe_results()])

    def report_failure(self) -> None:
        self._close(self._describe_failures())

    def _close(self, lines: Iterable[str]) -> None:
        with self.lock:
            self._receive_messages()
            self.closed_event.set()
        for line in lines:
            self.log_info(line)
        self.snakemake.suppress_remaining_log()

    def _monitor_progress(self, pending: list[Job[Any]], machine: Machine) -> None:
        next_report_time = time.monotonic() - self.start_time + MIN_PROGRESS_SECONDS
        totals = Counter(job.stage for job in pending)
        while not self.closed_event.wait(0.5):
            with self.lock:
                self._receive_messages()
            elapsed = time.monotonic() - self.start_time
            if elapsed < next_report_time or self.is_interrupted:
                continue
            interval = min(max(MIN_PROGRESS_SECONDS, elapsed / 4), MAX_PROGRESS_SECONDS)
            next_report_time = elapsed + interval
            pending = [job for job in pending if not is_finished(job.directory)]
            finished_counts = totals - Counter(job.stage for job in pending)
            counts = [
                f"{finished_counts[stage]} of {format_count(totals[stage], noun)}"
                for stage, noun in STAGE_NOUNS.items()
                if totals[stage]
            ]
            counts += [f"{format_count(len(self.failures), 'job')} failed"] * bool(self.failures)
            if pending:
                eta = estimate_eta(self.plan.index.jobs.values(), pending, machine)
                line = f"{format_duration(elapsed):>9}  {eta}. {', '.join(counts)}"
                self.log_info(line.rstrip(". "), is_progress=True)

    def _receive_messages(self) -> None:
        for message in log_relay.receive_messages(self.message_directory):
            if message.is_error:
                self.errors[message.log] = message
            else:
                self._log_job_warning(message.log, message.text)

    def _handle_failure(self, failure: JobFailure) -> bool:
        """Record a failed attempt, and return whether to retry it.

        In a shared allocation, only the jobs that logged an error count as failed. An error may be
        specific to a node, so a job is retried until the same error occurs twice.
        """
        if failure.user_rule:  # Snakemake reports it
            return failure.may_retry
        with self.lock:
            self._receive_messages()
            errors = [self.errors.pop(log) for log in failure.logs if log in self.errors]
            is_retried = failure.may_retry and not (errors and self.seen_errors.issuperset(errors))
            self.seen_errors.update(errors)
            fallback = log_relay.LogMessage(
                failure.logs[0], failure.cause or UNKNOWN_FAILURE_MESSAGE
            )
            for message in errors or [fallback]:
                if self.is_interrupted:
                    if errors:
                        self._log_job_warning(message.log, message.text)
                elif is_retried:
                    self._log_job_warning(message.log, f"did not finish. Retrying. {message.text}")
                else:
                    self.failures.append(message)
                    # Delayed, because the final summary reports it if the run ends first.
                    arguments = [message.log, f"failed. {message.text}"]
                    timer = threading.Timer(5, self._log_job_warning, arguments)
                    timer.daemon = True
                    timer.start()
        return is_retried

    def _log_job_warning(self, log: str, text: str) -> None:
        self.repeat_counts[text] += 1
        if self.repeat_counts[text] <= MAX_REPEATS and not self.closed_event.is_set():
            suffix = " (Further repeats are hidden.)" * (self.repeat_counts[text] == MAX_REPEATS)
            self.snakemake.log_warning(f"{_get_job_name(log)}: {text}{suffix}")

    def _describe_results(self) -> Iterator[str]:
        rules = self.snakemake.get_rule_names()
        report, study = self.plan.report, self.plan.config.directory
        if "publish_preview" in rules:
            yield f"Variation models: {study / 'variations.html'}"
        if "publish_report" in rules and list_published_files(report):
            if answer := reports.read_answer(report.directory):
                yield f"\n{answer}\n"
            yield f"Report: {study / 'report.html'}"
        elif "tabulate" in rules:
            yield f"Tables: {study / 'tables'}/"
        if self.previous_report and self.previous_report != find_published_report(report):
            differences = reports.describe_differences(self.previous_report, report)
            yield (
                f"This replaces the report {differences}. "
                f"It is kept at {reports.get_page_path(self.previous_report)}; "
                "`snakemake reports` lists them all."
            )

    def _describe_failures(self) -> Iterator[str]:
        causes: dict[str, list[log_relay.LogMessage]] = {}
        for message in self.failures:
            causes.setdefault(message.text, []).append(message)
        for text, (first, *others) in causes.items():
            suffix = f" and {format_count(len(others), 'other job')}" if others else ""
            name = _get_job_name(first.log)
            yield f"\n{first.traceback}{name}{suffix} failed. Its log is {first.log}"
            yield text
            if (directory := Path(first.log).parent).parent.name in STAGES:
                yield f"To debug it: weatherproof debug {shlex.quote(str(directory))}"
        if self.is_interrupted:
            yield "Stopped. The same command resumes."
        else:
            yield "\nFix the cause and run the same command again. What has finished is kept."


def _format_job_counts(jobs: list[Job[Any]]) -> str:
    counts = Counter(STAGE_NOUNS.get(job.stage) for job in jobs)
    parts = [format_count(counts[noun], noun) for noun in STAGE_NOUNS.values() if counts[noun]]
    if counts[None]:
        parts.append(format_count(counts[None], "other job" if parts else "job"))
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _get_job_name(log: str) -> str:
    """Return the name of a job or a tool, from the path of its log."""
    path = Path(log)
    return path.parent.name.rsplit("-", 1)[0] if path.name.startswith("log-") else path.stem
