"""The hub client's own progress bar, which also sets the stage that a loading server reports."""

from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from headstart.progress import publish


class DownloadBar(tqdm):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self._done = self.n  # tqdm stops counting when it is not shown

    def update(self, n: float = 1) -> None:
        self._done += n
        publish("Downloading", self._done, self.total or 0)
        super().update(n)

    def close(self) -> None:
        publish("Downloading", 0, 0)
        super().close()
