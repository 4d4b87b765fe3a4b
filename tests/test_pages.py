"""The page allocator, against a plain list of what each row has written."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from .package import qk

ACTIONS = st.tuples(
    st.sampled_from(["start", "extend", "extend", "fork", "release"]),
    st.integers(0, 100),
    st.integers(1, 20),
)


@given(size=st.sampled_from([1, 4, 8]), actions=st.lists(ACTIONS, min_size=10, max_size=80))
def test_no_page_is_lost_or_written_by_two_rows(size, actions):
    memory, texts, names = {}, {}, itertools.count()

    def held():
        return {page for own in pages.of_row.values() for page in own}

    def grow():
        assert held() == set(memory), "a free page was lost"
        new = range(-len(memory) - 3, -len(memory))
        memory.update((page, [None] * size) for page in new)
        return new

    pages = qk._engine.pages.Pages(size, grow)
    for action, choice, count in actions:
        row = sorted(texts)[choice % len(texts)] if texts and action != "start" else next(names)
        if action == "release" and row in texts:
            pages.release(row)
            del texts[row]
        elif action == "fork" and row in texts:
            texts[new := next(names)] = texts[row].copy()
            if copy := pages.fork(row, new, len(texts[row])):
                memory[copy[1]] = memory[copy[0]].copy()
        else:
            text = texts.setdefault(row, [])
            own = pages.reserve(row, len(text) + count)
            for index in range(len(text), len(text) + count):
                text.append(next(names))
                memory[own[index // size]][index % size] = text[-1]
        assert pages.tokens == size * len(held())
        for row, text in texts.items():
            stored = [token for page in pages.of_row[row] for token in memory[page]]
            assert stored[: len(text)] == text and len(stored) < len(text) + size
