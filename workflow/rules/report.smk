# Tables, figures and pages are made in their own directories, and then published together.

SUMMARIES = Stage("summaries")
PLOTS = Stage("plots")
REPORTS = Stage("reports")
PREVIEWS = Stage("previews")


rule tabulate:
    """Write public/tables/, public/best/ and record.json."""
    input:
        variations=SUMMARIES.input("variations"),
        diagnostics=SUMMARIES.input("diagnostics"),
        duplicates=SUMMARIES.input("duplicates"),
        runs=SUMMARIES.input("runs"),
        pretrained=SUMMARIES.input("pretrained"),
        probes=SUMMARIES.input("probes"),
        sites=SUMMARIES.input("sites"),
        predictions=SUMMARIES.input("predictions"),
        readouts=SUMMARIES.input("readouts"),
        evaluations=SUMMARIES.input("evaluations"),
    output:
        SUMMARIES.marker,
    log:
        SUMMARIES.log,
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=script("tables.py"),
        job=SUMMARIES.get_directory,
    shell:
        RUN_JOB


rule plot:
    """Write public/figures/ and record.json."""
    input:
        tables=PLOTS.input("tables"),
    output:
        PLOTS.marker,
    log:
        PLOTS.log,
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=script("plot.py"),
        job=PLOTS.get_directory,
    shell:
        RUN_JOB


rule write_report:
    """Write public/report.html and record.json."""
    input:
        variations=REPORTS.input("variations"),
        diagnostics=REPORTS.input("diagnostics"),
        tables=REPORTS.input("tables"),
        figures=REPORTS.input("figures"),
    output:
        REPORTS.marker,
    log:
        REPORTS.log,
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=script("report.py"),
        job=REPORTS.get_directory,
    shell:
        RUN_JOB


rule preview:
    """Write public/variations.html and record.json."""
    input:
        variations=PREVIEWS.input("variations"),
        diagnostics=PREVIEWS.input("diagnostics"),
    output:
        PREVIEWS.marker,
    log:
        PREVIEWS.log,
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=script("preview.py"),
        job=PREVIEWS.get_directory,
    shell:
        RUN_JOB


rule publish_report:
    """Copy the report, tables/, figures/ and best/ to results/<study>/."""
    input:
        PLAN.summary.list_inputs,
    output:
        PLAN.summary.output,
        report(PLAN.summary.list_files("metrics.csv"), "../report/metrics.rst", category="Tables"),
        report(PLAN.summary.list_files("training.csv"), "../report/training.rst", category="Tables"),
        report(PLAN.summary.list_files("*.png"), "../report/figure.rst", category="Figures"),
    log:
        f"{STUDY}/logs/publish_report.txt",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=script("publish.py"),
        job=PLAN.summary.directory,
    shell:
        "{params.script} {params.job:q} {log:q}"


# The published files are copies, so Snakemake's deleting one loses no result.
rule publish_file:
    """Make each file in tables/, figures/ and best/ a target, for a user's rule to take as input."""
    input:
        report=PLAN.summary.output,
    output:
        f"{STUDY}/{{file}}",
    log:
        f"{STUDY}/logs/publish_file/{{file}}.txt",
    wildcard_constraints:
        file=LAUNCH.get_published_pattern(),
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=script("publish_file.py"),
        job=PLAN.summary.directory,
    shell:
        "{params.script} {params.job:q} {log:q} {wildcards.file:q}"


rule publish_preview:
    """Copy variations.html to results/<study>/."""
    input:
        PLAN.preview.list_inputs,
    output:
        PLAN.preview.output,
    log:
        f"{STUDY}/logs/publish_preview.txt",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=script("publish.py"),
        job=PLAN.preview.directory,
    shell:
        "{params.script} {params.job:q} {log:q}"
