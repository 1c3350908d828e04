# Per-image results, so that a new metric never touches a model. A trained classifier's take
# seconds. Those of a pretrained network, or of an adapter that learns, may take hours and a GPU.

PRIORS = Stage("priors")
PREDICTIONS = Stage("predictions")
SEARCHES = Stage("searches")
ADAPTERS = Stage("adapters")
SITES = Stage("sites")
EVALUATIONS = Stage("evaluations")


rule choose_prior:
    """Choose batch norm's N for a small classifier, in prior.json."""
    input:
        run=PRIORS.input("run"),
        sets=PRIORS.input("sets"),
        clean=PRIORS.input("clean"),
        duplicates=PRIORS.input("duplicates"),
    output:
        PRIORS.marker,
    log:
        PRIORS.log,
    conda:
        ENVIRONMENT
    resources:
        mem_mb=PRIORS.get_memory_mb,
        runtime=PRIORS.get_time_limit_minutes,
        turns=1,
    params:
        script=script("choose_prior.py"),
        job=PRIORS.get_directory,
    shell:
        RUN_JOB


rule predict:
    """Store a small classifier's predictions in logits.npz."""
    input:
        run=PREDICTIONS.input("run"),
        sets=PREDICTIONS.input("sets"),
        clean=PREDICTIONS.input("clean"),
        validation=PREDICTIONS.input("validation"),
        prior=PREDICTIONS.input("prior"),
        state=PREDICTIONS.input("state"),
    output:
        PREDICTIONS.marker,
    log:
        PREDICTIONS.log,
    conda:
        ENVIRONMENT
    resources:
        mem_mb=PREDICTIONS.get_memory_mb,
        runtime=PREDICTIONS.get_time_limit_minutes,
        turns=1,
    params:
        script=script("predict.py"),
        job=PREDICTIONS.get_directory,
    shell:
        RUN_JOB


rule search_prior:
    """Choose batch norm's N for a large network, in prior.json."""
    input:
        run=SEARCHES.input("run"),
        sets=SEARCHES.input("sets"),
        clean=SEARCHES.input("clean"),
        duplicates=SEARCHES.input("duplicates"),
    output:
        SEARCHES.marker,
    log:
        SEARCHES.log,
    conda:
        ENVIRONMENT
    threads: SEARCHES.get_thread_count
    resources:
        mem_mb=SEARCHES.get_memory_mb,
        runtime=SEARCHES.get_time_limit_minutes,
        gpu=SEARCHES.get_gpu_count,
    params:
        script=script("choose_prior.py"),
        job=SEARCHES.get_directory,
    shell:
        RUN_JOB


rule prepare_adapter:
    """Store what an adapter learns from clean images in state.safetensors."""
    input:
        run=ADAPTERS.input("run"),
        clean=ADAPTERS.input("clean"),
    output:
        ADAPTERS.marker,
    log:
        ADAPTERS.log,
    conda:
        ENVIRONMENT
    threads: ADAPTERS.get_thread_count
    resources:
        mem_mb=ADAPTERS.get_memory_mb,
        runtime=ADAPTERS.get_time_limit_minutes,
        gpu=ADAPTERS.get_gpu_count,
    params:
        script=script("prepare_adapter.py"),
        job=ADAPTERS.get_directory,
    shell:
        RUN_JOB


rule freeze_statistics:
    """Copy a model with a site's batch norm statistics to weights.safetensors."""
    input:
        run=SITES.input("run"),
        sets=SITES.input("sets"),
        clean=SITES.input("clean"),
    output:
        SITES.marker,
    log:
        SITES.log,
    conda:
        ENVIRONMENT
    threads: SITES.get_thread_count
    resources:
        mem_mb=SITES.get_memory_mb,
        runtime=SITES.get_time_limit_minutes,
        gpu=SITES.get_gpu_count,
    params:
        script=script("freeze_statistics.py"),
        job=SITES.get_directory,
    shell:
        RUN_JOB


rule evaluate:
    """Score a large network, or an adapter that learns, in scores.npz."""
    input:
        run=EVALUATIONS.input("run"),
        sets=EVALUATIONS.input("sets"),
        clean=EVALUATIONS.input("clean"),
        validation=EVALUATIONS.input("validation"),
        prior=EVALUATIONS.input("prior"),
        state=EVALUATIONS.input("state"),
    output:
        EVALUATIONS.marker,
    log:
        EVALUATIONS.log,
    priority: EVALUATIONS.get_priority
    conda:
        ENVIRONMENT
    threads: EVALUATIONS.get_thread_count
    resources:
        mem_mb=EVALUATIONS.get_memory_mb,
        runtime=EVALUATIONS.get_time_limit_minutes,
        gpu=EVALUATIONS.get_gpu_count,
    params:
        script=script("predict.py"),
        job=EVALUATIONS.get_directory,
    shell:
        RUN_JOB
