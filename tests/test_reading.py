"""Batch prefetching for a GPU. These tests run without one."""

import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from support import SIGNS, encode_image
from weatherproof.data.image_set import EncodedImages
from weatherproof.data.pixels import concatenate_lazily
from weatherproof.errors import UserError
from weatherproof.evaluation.reading import read_in_processes, read_in_threads
from weatherproof.training.prefetching import prefetch_images

FILES = [encode_image(image) for image in SIGNS.images]
ORDER = np.random.default_rng(0).permutation(len(FILES))
CHUNKS = np.array_split(ORDER, 25)


@pytest.mark.parametrize("read", [read_in_processes, read_in_threads])
def test_workers_preserve_order_and_rng_state(read):
    images = concatenate_lazily([EncodedImages(SIGNS.names, FILES.__getitem__)])
    state = torch.get_rng_state()
    assert images.decodes
    actual = np.concatenate([batch.copy() for batch in read(images, CHUNKS)])
    assert np.array_equal(actual, SIGNS.images[ORDER])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("read", [read_in_processes, read_in_threads])
def test_corrupt_file_error_has_name_and_no_traceback(read):
    images = EncodedImages(["a", "b"], [FILES[0], b"<html>"].__getitem__)
    with pytest.raises(UserError, match=r"^b is damaged [^\n]*$"):
        list(read(images, [np.array([0]), np.array([1])]))


def read_for_training(images, chunks):
    return prefetch_images(images, enumerate(chunks), 0, "cpu", 2)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("read", [read_in_processes, read_for_training])
def test_workers_ignore_signals_and_exit_on_close(read, signal_number):
    batches = read(EncodedImages(SIGNS.names, FILES.__getitem__), CHUNKS)
    for _ in range(8):  # by now each worker has started
        next(batches)
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal_number)
    for _ in range(16):
        next(batches)
    batches.close()
    assert not multiprocessing.active_children()


def test_process_exits_after_an_error_while_its_workers_run():
    program = """
from weatherproof.runtime.workers import make_loader
batches = iter(make_loader(range(100), 2))
for _ in range(8):
    next(batches)
raise MemoryError
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert process.stderr.splitlines()[-1] == b"MemoryError"
