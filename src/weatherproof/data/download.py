"""Resumable downloads with retries and checksum verification."""

import logging
import time
from pathlib import Path

import requests
from tqdm import tqdm
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from weatherproof import __version__
from weatherproof.errors import UserError
from weatherproof.runtime.files import hash_file
from weatherproof.runtime.locks import hold_lock

RETRY_DELAYS = (1, 2, 4, 8, 16, 32)  # seconds, after consecutive failures without progress
MAX_RETRY_DELAY = 3600
RETRYABLE_STATUS_CODES = (200, 206, 408, 425, 429, 500, 502, 503, 504)
# Zenodo rejects the default User-Agent.
HEADERS = {"User-Agent": f"weatherproof/{__version__}", "Accept-Encoding": "identity"}
_RECOVERY_HINT = (
    "Run the same command again to resume. Set dataset.path if you have a copy, or dataset.url if "
    "you know a mirror. To try the pipeline without a network, run `make demo`, or "
    "`snakemake --configfile studies/demo.yaml`."
)

log = logging.getLogger(__name__)


def download_file(url: str, checksum: str, path: Path) -> None:
    """Download `url` to `path`, which is created only if its MD5 equals `checksum`.

    urllib3's Retry cannot drive the loop: it does not cover errors in a streamed body.
    """
    partial_path = path.with_name(path.name + ".part")
    with hold_lock(path.with_name(path.name + ".lock")):
        if path.exists():
            return
        partial_path.touch()
        delays = list(RETRY_DELAYS)
        while True:
            previous_size = partial_path.stat().st_size
            try:
                _fetch_remainder(url, partial_path)
                break
            except requests.RequestException as error:
                delays = (
                    list(RETRY_DELAYS) if partial_path.stat().st_size > previous_size else delays
                )
                if (
                    not delays
                    or (delay := _get_retry_delay(error, delays.pop(0))) > MAX_RETRY_DELAY
                ):
                    raise UserError(f"Cannot download {url}: {error}\n{_RECOVERY_HINT}") from error
                log.warning("%s. Retrying in %.0f s.", error, delay)
                time.sleep(delay)
        if (actual_checksum := hash_file(partial_path, "md5")) != checksum:
            partial_path.unlink()
            raise UserError(
                f"{path.name} has the checksum {actual_checksum}, expected {checksum}. Run the "
                "same command to download it again. If a mirror's file differs intentionally, set "
                "dataset.checksum."
            )
        partial_path.replace(path)


def _get_retry_delay(error: requests.RequestException, default_delay: float) -> float:
    """Return the delay in seconds, or infinity if `error` is permanent."""
    if (response := error.response) is None:
        return float("inf") if isinstance(error, ValueError) else default_delay  # malformed URL
    if response.status_code not in RETRYABLE_STATUS_CODES:
        return float("inf")
    try:
        return max(default_delay, Retry().get_retry_after(response.raw) or 0)
    except InvalidHeader:
        return default_delay


def _fetch_remainder(url: str, partial_path: Path) -> None:
    """Append the missing bytes to `partial_path`, which is never truncated."""
    local_size = partial_path.stat().st_size
    headers = {**HEADERS, "Range": f"bytes={local_size}-"}
    with requests.get(url, headers=headers, stream=True, timeout=60) as response:
        if response.status_code == requests.codes.range_not_satisfiable:
            return
        response.raise_for_status()
        if "html" in response.headers.get("Content-Type", ""):
            raise requests.HTTPError("The server sent a web page, not the file", response=response)
        # A server without range support restarts at byte 0, so skip the first `local_size` bytes.
        offset = local_size if response.status_code == requests.codes.partial_content else 0
        total = offset + int(response.headers.get("Content-Length", 0))
        with (
            partial_path.open("ab") as file,
            tqdm(
                total=total, initial=offset, unit="B", unit_scale=True, mininterval=1
            ) as progress_bar,
        ):
            for chunk in response.iter_content(2**16):
                file.write(chunk[max(0, local_size - offset) :])
                offset += len(chunk)
                progress_bar.update(len(chunk))
        if offset < local_size:
            raise requests.HTTPError(
                f"The response has under {local_size} bytes", response=response
            )
