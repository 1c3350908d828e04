# Variation models, and the checks on them.

VARIATIONS = Stage("variations")
JUDGES = Stage("judges")
DIAGNOSTICS = Stage("diagnostics")


rule train_variation:
    """Train or fit a variation model, into weights.safetensors."""
    input:
        clean=VARIATIONS.input("clean"),
        corrupted=VARIATIONS.input("corrupted"),
        judge=VARIATIONS.input("judge"),
        checks=VARIATIONS.input("checks"),
    output:
        VARIATIONS.marker,
    log:
        VARIATIONS.log,
    priority: 1  # report a poor fit before the classifiers start
    conda:
        ENVIRONMENT
    threads: VARIATIONS.get_thread_count
    resources:
        mem_mb=VARIATIONS.get_memory_mb,
        runtime=VARIATIONS.get_time_limit_minutes,
        gpu=VARIATIONS.get_gpu_count,
    params:
        script=script("train_variation.py"),
        job=VARIATIONS.get_directory,
    shell:
        RUN_JOB


rule train_judge:
    """Train the classifier that assesses variation models, into weights.safetensors."""
    input:
        clean=JUDGES.input("clean"),
        checks=JUDGES.input("checks"),
    output:
        JUDGES.marker,
    log:
        JUDGES.log,
    priority: 1
    conda:
        ENVIRONMENT
    resources:
        mem_mb=JUDGES.get_memory_mb,
        runtime=JUDGES.get_time_limit_minutes,
    params:
        script=script("train_classifier.py"),
        job=JUDGES.get_directory,
    shell:
        RUN_JOB


rule diagnose:
    """Measure a variation model, into diagnostics.json and samples.png."""
    input:
        clean=DIAGNOSTICS.input("clean"),
        corrupted=DIAGNOSTICS.input("corrupted"),
        variation=DIAGNOSTICS.input("variation"),
        judge=DIAGNOSTICS.input("judge"),
    output:
        DIAGNOSTICS.marker,
    log:
        DIAGNOSTICS.log,
    priority: 1
    conda:
        ENVIRONMENT
    resources:
        mem_mb=DIAGNOSTICS.get_memory_mb,
        runtime=DIAGNOSTICS.get_time_limit_minutes,
        turns=1,
    params:
        script=script("diagnose.py"),
        job=DIAGNOSTICS.get_directory,
    shell:
        RUN_JOB
