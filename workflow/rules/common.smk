# Connects the study's plan to Snakemake. Each rule passes a job's directory to a script in
# ../scripts/, which reads the job's settings from job.json there and writes its result beside it.
#
# A rule's declared output is only a marker file, named after this invocation, so that Snakemake can
# never delete a result. Its inputs are the markers of its upstream jobs, named by role: the script
# reads the result for `clean=` with `job.get_input_path("clean")`. A role that a job does not use
# is empty, and `checks` only order the jobs. The rule's docstring names its result.

from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

from weatherproof.pipeline.snakemake.launch import ClusterLaunch, Launch
from weatherproof.layout import WORKFLOW

ENVIRONMENT = str(WORKFLOW.parent / "envs" / "weatherproof.yaml")
RUN_JOB = "{params.script} {params.job:q} {log:q} && touch {output:q}"


class PageTarget:
    """The inputs and outputs of the rule that publishes a page. The Snakefile requests `output`."""

    def __init__(self, job, name):
        self.job, self.directory = job, str(job.directory)
        self.output = str(job.study_directory / name)
        self.files = LAUNCH.check_published_page(job, self.output)

    def list_inputs(self, wildcards):
        # Snakemake skips even a forced job if a producer of its `ancient` inputs runs again.
        markers = LAUNCH.list_markers(LAUNCH.plan.list_required_jobs(self.job))
        return ancient(markers) if self.files else markers

    def list_files(self, pattern):
        return [str(file) for file in self.files if file.match(pattern)]


if workflow.remote_exec:
    LAUNCH = ClusterLaunch(workflow)
else:
    LAUNCH = Launch(workflow, config)
    STUDY = str(LAUNCH.plan.config.directory)
    PLAN = SimpleNamespace(
        summary=PageTarget(LAUNCH.plan.report, "report.html"),
        preview=PageTarget(LAUNCH.plan.preview, "variations.html"),
    )

    onstart:
        LAUNCH.start()

    onsuccess:
        LAUNCH.finish()

    onerror:
        LAUNCH.terminal.report_failure()


script = LAUNCH.get_command


wildcard_constraints:
    study="[^/]+",
    job="[^/]+",
    launch="[0-9a-f]+",


# Jobs that share a cluster allocation run sequentially.
resource_scopes:
    turns="local",


class Stage:
    """The files, inputs and resources of the jobs in results/<study>/<name>/."""

    def __init__(self, name):
        self.name, self.roles = name, set()
        self.get_markers = lru_cache(1)(self.get_markers)  # called once for each role
        self.marker = f"results/{{study}}/{name}/{{job}}/done-{{launch}}"
        self.log = f"results/{{study}}/{name}/{{job}}/log-{{launch}}.txt"

    def get_directory(self, wildcards):
        return f"results/{wildcards.study}/{self.name}/{wildcards.job}"

    def get_job(self, wildcards):
        return LAUNCH.get_job(Path(self.get_directory(wildcards)))

    def input(self, role):
        """Return an input function for the marker files of a job's upstream jobs in `role`."""
        self.roles.add(role)
        return lambda wildcards: ancient(
            self.get_markers(self.get_directory(wildcards)).get(role, [])
        )

    def get_markers(self, directory):
        markers = LAUNCH.get_inputs(LAUNCH.get_job(Path(directory)))
        if missing := [role for role in markers if markers[role] and role not in self.roles]:
            raise WorkflowError(f"Add the inputs {missing} to the rule for {self.name}/.")
        return markers

    def get_priority(self, wildcards):
        """Return a value in [0, 1) that starts long jobs first, so none runs alone at the end."""
        seconds = self.get_job(wildcards).cost.seconds
        return seconds / (seconds + 3600)

    def get_thread_count(self, wildcards):
        return LAUNCH.machine.get_thread_count(self.get_job(wildcards))

    def get_memory_mb(self, wildcards):
        return LAUNCH.machine.get_memory_mb(self.get_job(wildcards))

    def get_time_limit_minutes(self, wildcards, attempt):
        return LAUNCH.machine.get_time_limit_minutes(self.get_job(wildcards), attempt)

    def get_gpu_count(self, wildcards):
        return LAUNCH.machine.get_gpu_count(self.get_job(wildcards))
