"""Random sequences of user actions on a tiny study. SEQUENCES=100 runs more of them."""

import os
import random
import shutil
import signal
import time
from contextlib import suppress

import pytest

from support import Study, create_dataset_files, wait_until, write_files

CONFIGS = [
    {},
    {"evaluation": {"ece_bins": 5}},
    {"training": {"epochs": 30}},
    {"seeds": [0, 1]},
    {"methods": ["vanilla", "mda"]},
]
TRAINING_CONFIG_INDICES = [2, 3, 4]  # these train a model that CONFIGS[0] does not
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
DERIVED_DIRECTORIES = ["data", "predictions", "diagnostics", "duplicates", "summaries", "plots"]
DERIVED_DIRECTORIES += ["reports", "tables", "figures", "../../.snakemake"]
UNTIMED_TABLES = ["summary", "per-class", "reliability", "datasets", "mce"]


def read_published_state(study):
    files = [*study.results.glob("tables/[!.]*"), *study.results.glob("figures/[!.]*")]
    return sorted(x.name for x in files), [
        x.to_csv() for x in (study.read_scores(), *map(study.read_table, UNTIMED_TABLES))
    ]


def count_logs(study):
    return len(list(study.results.glob("*/*/log-*")))


@pytest.fixture(scope="module")
def get_reference_study(tmp_path_factory):
    """Return a function that runs one config's study from scratch, once."""
    studies = {}

    def get_study(config_index):
        if config_index not in studies:
            directory = tmp_path_factory.mktemp("fresh")
            site_files = {
                name.replace("/", "-mud-5/", 1): image
                for name, image in create_dataset_files().items()
            }
            write_files(directory / "images", create_dataset_files() | site_files)
            dataset = {"kind": "folder", "path": "images", "size": 16}
            studies[config_index] = Study(directory, dataset=dataset, corruptions=["mud"])
            studies[config_index].run_in_process(**CONFIGS[config_index])
        return studies[config_index]

    return get_study


class SimulatedUser:
    def __init__(self, study, rng):
        self.study, self.rng, self.configs, self.processes = study, rng, [0], []

    def start(self, config_index):
        self.processes.append(
            self.study.start(file=f"{len(self.processes)}.yaml", **CONFIGS[config_index])
        )
        return self.processes[-1]

    def change_config(self):
        self.configs.append(self.rng.randrange(len(CONFIGS)))
        if self.rng.random() < 0.5:
            self.kill()
        elif self.rng.random() < 0.5:
            self.run_concurrently()

    def revert_config(self):
        self.configs = self.configs[:-1] or self.configs
        self.study.run(**CONFIGS[self.configs[-1]])

    def delete_directory(self):
        shutil.rmtree(self.study.results / self.rng.choice(DERIVED_DIRECTORIES), ignore_errors=True)

    def kill(self, signal_number=None):
        """Signal a run soon after one of its first jobs starts. Return whether it was running."""
        target_count = count_logs(self.study) + self.rng.randint(1, 3)
        process = self.start(self.configs[-1])
        wait_until(lambda: process.poll() is not None or count_logs(self.study) >= target_count)
        time.sleep(self.rng.uniform(0, 0.2))
        signal_number = signal_number or self.rng.choice(SIGNALS)
        send_signal = self.rng.choice([os.killpg, os.kill])  # all processes, or Snakemake alone
        if process.poll() is None:
            with suppress(ProcessLookupError):
                send_signal(process.pid, signal_number)
        return process.wait(120) != 0

    def run_concurrently(self):
        first = self.start(self.configs[-1])
        time.sleep(self.rng.uniform(0, 3))
        second = self.start(self.rng.choice([self.configs[-1], self.rng.randrange(len(CONFIGS))]))
        for process in (first, second):
            output = process.communicate()[0]
            assert process.returncode == 0, output[-4000:]

    def prune_without_confirming(self):
        self.study.run("prune", **self.rng.choice(CONFIGS))


ACTIONS = [name for name in vars(SimulatedUser) if name not in ("start",) and name[0] != "_"]
DEFAULT_SEED_COUNT = 3


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCES", DEFAULT_SEED_COUNT))))
def test_no_sequence_loses_a_model_or_changes_a_table(seed, get_reference_study, tmp_path):
    """Each sequence starts with a kill. Together, the default seeds use every signal and action."""
    rng, study = random.Random(seed), get_reference_study(0).copy_to(tmp_path)
    if rng.random() < 0.25:
        shutil.rmtree(tmp_path / "results")
    user, models = SimulatedUser(study, rng), study.snapshot_models()
    user.configs.append(rng.choice(TRAINING_CONFIG_INDICES))
    assert user.kill(SIGNALS[seed % len(SIGNALS)])
    actions = ACTIONS[seed::DEFAULT_SEED_COUNT]
    for action in actions if seed < DEFAULT_SEED_COUNT else rng.choices(ACTIONS, k=4):
        print(action, user.configs)
        getattr(user, action)()
        assert models.items() <= (models := study.snapshot_models()).items()
    study.run(**CONFIGS[last := user.configs[-1]])
    for process in (x for x in user.processes if not x.stdout.closed):
        process.communicate()  # waits for any job that outlived it
    assert models.items() <= study.snapshot_models().items()
    # None twice.
    assert len({x.read_bytes() for x in study.snapshot_models()}) == len(study.snapshot_models())
    assert read_published_state(study) == read_published_state(get_reference_study(last))
    assert (study.results / "report.html").exists()
