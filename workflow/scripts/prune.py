"""Delete the superseded results. Expensive ones require confirmation."""

import sys
from contextlib import suppress

from weatherproof.pipeline.plan.study import Plan
from weatherproof.pipeline.stages import Invocation
from weatherproof.pipeline.store.pruning import (
    describe_results,
    find_superseded,
    get_confirmation_token,
    remove_result,
    select_expensive,
)


def main(invocation: Invocation) -> None:
    directories = find_superseded(invocation.config.directory, Plan(invocation.config).index.jobs)
    print("\n".join(describe_results(directories)) or "Nothing is superseded.")
    token, answer = get_confirmation_token(directories), invocation.confirm
    if select_expensive(directories) and answer is None and sys.stdin.isatty():
        with suppress(EOFError):
            answer = input("This config does not use them. Type yes to delete them permanently: ")
    if select_expensive(directories) and str(answer).strip().lower() not in ("yes", token):
        prefix = "" if answer is None else f"{answer!r} does not confirm this list. "
        print(f"{prefix}Nothing was deleted. To delete it all, add confirm={token} to --config.")
        return
    in_use = [directory for directory in directories if not remove_result(directory)]
    print(*(f"In use, so kept: {directory}\n" for directory in in_use), end="", sep="")
    deleted_count = len(directories) - len(in_use)
    print(f"Deleted {deleted_count} results. Reports are kept: see `snakemake reports`.")
