# From a download or a local copy to one array for each condition.

DATA = Stage("data")
DUPLICATES = Stage("duplicates")


rule download:
    """Fetch the dataset's archives into downloads/."""
    output:
        ".snakemake/weatherproof/{launch}/downloaded",
    log:
        "downloads/log-{launch}.txt",
    localrule: True
    conda:
        ENVIRONMENT
    params:
        script=script("download.py"),
        invocation=subpath(output[0], parent=True),
    shell:
        "{params.script} {params.invocation}/invocation.json {log:q} && touch {output:q}"


rule prepare:
    """Decode or corrupt one condition's images into images.npz."""
    input:
        archives=DATA.input("archives"),
        clean=DATA.input("clean"),
    output:
        DATA.marker,
    log:
        DATA.log,
    priority: 2  # every other job depends on these
    localrule: True
    conda:
        ENVIRONMENT
    resources:
        mem_mb=DATA.get_memory_mb,
    params:
        script=script("prepare.py"),
        job=DATA.get_directory,
    shell:
        RUN_JOB


rule find_duplicates:
    """List the scored images that are also training images in duplicates.json."""
    input:
        train=DUPLICATES.input("train"),
        test=DUPLICATES.input("test"),
    output:
        DUPLICATES.marker,
    log:
        DUPLICATES.log,
    localrule: True
    conda:
        ENVIRONMENT
    resources:
        mem_mb=DUPLICATES.get_memory_mb,
    params:
        script=script("find_duplicates.py"),
        job=DUPLICATES.get_directory,
    shell:
        RUN_JOB
