# All of a study's rules. A Snakefile includes this file, and requests REPORT in its default target.
# The Snakefiles of releases 0.1 and 0.2 include the seven files below themselves.

# A cluster job reads its own frozen settings, never the config.
if not workflow.remote_exec:

    configfile: "config.yaml"


report: "../report/workflow.rst"


include: "common.smk"
include: "data.smk"
include: "variation.smk"
include: "training.smk"
include: "evaluation.smk"


REPORT = [] if workflow.remote_exec else PLAN.summary.output

if not workflow.remote_exec:

    include: "report.smk"
    include: "tools.smk"

    rule variations:
        """Train the variation models alone, up to variations.html."""
        input:
            PLAN.preview.output,
