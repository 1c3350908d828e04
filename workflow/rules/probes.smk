# Linear heads on a frozen backbone. Its features are extracted once, for all methods and seeds.

FEATURES = Stage("features")
PROBES = Stage("probes")
READOUTS = Stage("readouts")


rule extract_features:
    """Store a frozen backbone's features of one condition in features.npz."""
    input:
        pretrained=FEATURES.input("pretrained"),
        images=FEATURES.input("images"),
        variation=FEATURES.input("variation"),
        checks=FEATURES.input("checks"),
    output:
        FEATURES.marker,
    log:
        FEATURES.log,
    priority: FEATURES.get_priority
    conda:
        ENVIRONMENT
    threads: FEATURES.get_thread_count
    resources:
        mem_mb=FEATURES.get_memory_mb,
        runtime=FEATURES.get_time_limit_minutes,
        gpu=FEATURES.get_gpu_count,
    params:
        script=script("extract_features.py"),
        job=FEATURES.get_directory,
    shell:
        RUN_JOB


rule fit_probe:
    """Fit a linear head on stored features, into weights.safetensors."""
    input:
        clean=PROBES.input("clean"),
        corrupted=PROBES.input("corrupted"),
        generated=PROBES.input("generated"),
        pretrained=PROBES.input("pretrained"),
        variation=PROBES.input("variation"),
    output:
        PROBES.marker,
    log:
        PROBES.log,
    conda:
        ENVIRONMENT
    resources:
        mem_mb=PROBES.get_memory_mb,
        runtime=PROBES.get_time_limit_minutes,
    params:
        script=script("fit_probe.py"),
        job=PROBES.get_directory,
    shell:
        RUN_JOB


rule predict_from_features:
    """Store a linear head's predictions in logits.npz."""
    input:
        run=READOUTS.input("run"),
        sets=READOUTS.input("sets"),
        clean=READOUTS.input("clean"),
        validation=READOUTS.input("validation"),
    output:
        READOUTS.marker,
    log:
        READOUTS.log,
    conda:
        ENVIRONMENT
    resources:
        mem_mb=READOUTS.get_memory_mb,
        runtime=READOUTS.get_time_limit_minutes,
        turns=1,
    params:
        script=script("predict_from_features.py"),
        job=READOUTS.get_directory,
    shell:
        RUN_JOB
