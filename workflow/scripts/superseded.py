"""List the results that the config and the code do not use."""

from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.stages import Invocation
from weatherproof.pipeline.store.pruning import describe_results, find_superseded


def main(invocation: Invocation) -> None:
    directories = find_superseded(invocation.config.directory, Plan(invocation.config).index.jobs)
    print("\n".join(describe_results(directories)) or "Nothing is superseded.")
