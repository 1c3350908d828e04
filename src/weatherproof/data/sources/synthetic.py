"""The synthetic `drawn` dataset, which reads no files."""

from collections.abc import Iterator

from weatherproof.data.image_set import ImageSet
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.listing import SetInfo
from weatherproof.data.sources.source import Source
from weatherproof.data.synthetic.signs import draw_signs
from weatherproof.schema.conditions import Condition
from weatherproof.schema.framing import Framing
from weatherproof.schema.jobs import DataSettings


class SyntheticSource(Source):
    synthetic = True

    def __init__(self, dataset: DatasetConfig, seed: int, **counts: int) -> None:
        super().__init__(dataset)
        self.seed, self.counts = seed, counts

    def list_config_errors(self) -> Iterator[str]:
        for key in ("path", "url", "checksum", "clean"):
            if getattr(self.dataset, key):
                yield f"dataset.{key}: the drawn dataset reads no files. Set dataset.kind as well."
        if self.dataset.test != "auto":
            yield "dataset.test: does not apply to the drawn dataset. Set drawn.test instead."

    def get_expected_info(self, condition: Condition) -> SetInfo | None:
        count = self.counts[condition.split]
        return None if condition.corruption else SetInfo(f"seed {self.seed}", count)

    def make_settings(
        self, condition: Condition, contents: SetInfo, framing: Framing
    ) -> DataSettings:
        size, count = framing.size, contents.image_count
        return DataSettings(
            source="drawn", condition=condition, size=size, count=count, seed=self.seed
        )

    def read(self, settings: DataSettings) -> ImageSet:
        split = settings.condition.split
        return draw_signs(split, self.counts[split], settings.framing.size, self.seed)
