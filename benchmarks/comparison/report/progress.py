"""A bar on a terminal, and elsewhere a line for each thing that begins."""

import os
import time
from typing import TextIO

BAR_COLUMNS = 24
ERASE_LINE = "\r\x1b[K"


class Progress:
    """It also stands in for the standard error, so that messages appear above the bar."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.has_bar = stream.isatty() and os.environ.get("TERM") != "dumb"
        self.began = time.monotonic()
        self.done = self.total = 0.0
        self.label = self.unwritten = ""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def put(self, text: str) -> None:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:  # A terminal that is gone must not cost the report.
            self.has_bar = False

    def line(self) -> str:
        share = min(1, self.done / self.total) if self.total else 0
        minutes, seconds = divmod(int(self.elapsed), 60)
        bar = f"[{'#' * int(share * BAR_COLUMNS):.<{BAR_COLUMNS}}] " if self.has_bar else ""
        return f"{bar}{int(100 * share):3}% {minutes}:{seconds:02} {self.label}"

    def draw(self) -> None:
        try:
            columns = os.get_terminal_size(self.stream.fileno()).columns
        except OSError:
            columns = 0
        self.put(ERASE_LINE + self.line()[: (columns or 80) - 1])

    def show(self, label: str, steps: float = 0) -> None:
        """The steps are those that now begin."""
        is_new, self.label = label != self.label, label
        if self.has_bar:
            self.draw()
        elif is_new:
            self.put(self.line() + "\n")
        self.done += steps

    def write(self, text: str) -> int:
        lines, newline, self.unwritten = (self.unwritten + text).rpartition("\n")
        if newline:
            self.put(f"{ERASE_LINE * self.has_bar}{lines}\n")
            self.show(self.label)
        return len(text)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        self.put(ERASE_LINE * self.has_bar)
        self.has_bar = False
