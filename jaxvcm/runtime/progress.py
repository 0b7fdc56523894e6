"""Progress bars."""

import sys

from tqdm import tqdm

PROGRESS_DELAY_SECONDS = 3


def open_progress_bar(total: int, description: str, unit: str, progress: bool | None) -> tqdm:
    """With `progress=None`, the bar appears only on a long run in a terminal or notebook."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        leave=False,
        disable=not (is_interactive if progress is None else progress),
        delay=0 if progress else PROGRESS_DELAY_SECONDS,
    )
