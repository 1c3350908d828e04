"""Fetch the archives of the study's dataset."""

from weatherproof.data.download import download_file
from weatherproof.pipeline.stages import Invocation


def main(invocation: Invocation) -> None:
    for archive in invocation.config.source.list_downloads(invocation.conditions):
        download_file(archive.url, archive.md5, archive.file)
