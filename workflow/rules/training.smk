# One rule trains every classifier, whatever its method. Another fetches pretrained ones.

RUNS = Stage("runs")
PRETRAINED = Stage("pretrained")


rule train_classifier:
    """Train one classifier with one method and seed, into weights.safetensors."""
    input:
        clean=RUNS.input("clean"),
        corrupted=RUNS.input("corrupted"),
        variation=RUNS.input("variation"),
        pretrained=RUNS.input("pretrained"),
        checks=RUNS.input("checks"),
    output:
        RUNS.marker,
    log:
        RUNS.log,
    priority: RUNS.get_priority
    conda:
        ENVIRONMENT
    threads: RUNS.get_thread_count
    resources:
        mem_mb=RUNS.get_memory_mb,
        runtime=RUNS.get_time_limit_minutes,
        gpu=RUNS.get_gpu_count,
    params:
        script=script("train_classifier.py"),
        job=RUNS.get_directory,
    shell:
        RUN_JOB


rule fetch_pretrained:
    """Store a pretrained network with its classes in weights.safetensors."""
    input:
        classes=PRETRAINED.input("classes"),
    output:
        PRETRAINED.marker,
    log:
        PRETRAINED.log,
    localrule: True
    conda:
        ENVIRONMENT
    resources:
        mem_mb=PRETRAINED.get_memory_mb,
    params:
        script=script("fetch_pretrained.py"),
        job=PRETRAINED.get_directory,
    shell:
        RUN_JOB


include: "probes.smk"
