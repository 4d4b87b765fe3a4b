"""Which pages of the cache belong to which rows."""

from collections import Counter
from collections.abc import Iterable
from typing import Callable, Optional


class Pages:
    """Rows may share full pages, which nothing writes again. `grow` gives the numbers of more."""

    def __init__(self, size: int, grow: Callable[[], Iterable[int]]) -> None:
        self.size, self._grow = size, grow
        self.of_row: dict[int, list[int]] = {}
        self._free: list[int] = []
        self._holders: Counter[int] = Counter()

    @property
    def tokens(self) -> int:
        """The room in the pages that are held."""
        return len(self._holders) * self.size

    def reserve(self, row: int, tokens: int) -> list[int]:
        """Gives the row pages for this many tokens in all, and returns all that it has."""
        pages = self.of_row.setdefault(row, [])
        while len(pages) * self.size < tokens:
            if not self._free:
                self._free = sorted(self._grow(), reverse=True)
            pages.append(self._free.pop())
            self._holders[pages[-1]] = 1
        return pages

    def fork(self, source: int, row: int, tokens: int) -> Optional[tuple[int, int]]:
        """Starts a new row with another's first tokens. If they end inside a page, returns that
        page and the row's own, which the caller makes a copy of it."""
        whole, rest = divmod(tokens, self.size)
        self.of_row[row] = self.of_row[source][:whole]
        self._holders.update(self.of_row[row])
        pages = self.reserve(row, tokens)
        return (self.of_row[source][whole], pages[whole]) if rest else None

    def release(self, row: int) -> None:
        for page in self.of_row.pop(row):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._free.append(page)
