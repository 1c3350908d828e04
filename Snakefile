# Train image classifiers to withstand natural corruptions, and compare the methods.
#
# snakemake --cores 8          the whole study, up to results/<study>/report.html
# snakemake variations         the variation models alone, up to results/<study>/variations.html
# snakemake estimate           how long the study will take on this machine
# snakemake progress           the study's progress and remaining time
# snakemake reports            the reports of earlier configs, and how they differ
# snakemake superseded         the results that the config no longer uses; `prune` deletes them

from weatherproof.layout import WORKFLOW


include: str(WORKFLOW / "rules" / "study.smk")


rule all:
    default_target: True
    input:
        REPORT,
