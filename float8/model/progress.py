"""A progress bar on standard error."""

import sys
import time
from collections.abc import Callable


class ProgressBar:
    """Redraws one line on a terminal. A log gets a line every ten seconds, and the last."""

    def __init__(self, describe: Callable[[int, int], str]) -> None:
        self._describe = describe
        self._redraws, self._is_open, self._shown_at = sys.stderr.isatty(), False, time.monotonic()

    def show(self, done: int, total: int) -> None:
        if done < total and time.monotonic() - self._shown_at < (0.1 if self._redraws else 10):
            return
        share, self._shown_at, self._is_open = done / total if total else 1, time.monotonic(), self._redraws
        line = f"{share:4.0%} [{'#' * int(30 * share):30}] {self._describe(done, total)}"
        print(f"\r{line}" if self._redraws else f"{line}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._is_open:
            print(file=sys.stderr)
