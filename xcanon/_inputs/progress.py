"""The progress bar of long runs."""

from typing import Any


def progress_bar(total: int | None, progress: bool | None, unit: str) -> Any:
    """A tqdm bar. With `progress` None it shows only on a terminal, and only after a second."""
    from tqdm import tqdm

    if progress is None:
        return tqdm(total=total, unit=f" {unit}", disable=None, delay=1, leave=False)
    return tqdm(total=total, unit=f" {unit}", disable=not progress)
