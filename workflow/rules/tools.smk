# Targets that inspect or prune a study and compute no result.

for tool in ("estimate", "progress", "reports", "superseded", "prune"):

    rule:
        name:
            tool
        log:
            f"{STUDY}/logs/{tool}.txt",
        localrule: True
        conda:
            ENVIRONMENT
        params:
            script=script(f"{tool}.py"),
            invocation=str(LAUNCH.invocation),
        shell:
            "{params.script} {params.invocation:q} {log:q}"
