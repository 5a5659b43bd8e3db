"""One replica's KV cache pages: reference counts, a prefix index and eviction. It uses no JAX."""

import bisect
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

type PageTokens = tuple[int, ...]

_ROOT = -1


class PrefixMatch(NamedTuple):
    """The cached start of a sequence."""

    pages: list[int]  # full pages, which can be shared in place
    partial_page: int | None  # a further page, which must be copied before it is extended
    partial_length: int  # how many of that page's first tokens match


class BlockManager:
    """The index is a radix tree with a page at each node. Only a leaf can be partly filled.

    An indexed page that no sequence references stays until it is evicted, least recently used
    first. A parent is always used more recently than its children, so only leaves are evicted.
    """

    def __init__(self, page_size: int, max_page_count: int) -> None:
        self.page_size, self.max_page_count = page_size, max_page_count
        self.eviction_threshold = max_page_count  # below so many pages, a new page is preferred
        self.reference_counts: list[int] = []  # of every page that has been handed out
        self._free_pages: list[int] = []
        self._evictable_pages: OrderedDict[int, None] = OrderedDict()
        self._children: dict[int, list[tuple[PageTokens, int]]] = {}  # sorted
        self._indexed: dict[int, tuple[int, PageTokens]] = {}  # each page's parent and tokens

    @property
    def available_page_count(self) -> int:
        unused = self.max_page_count - len(self.reference_counts)
        return unused + len(self._free_pages) + len(self._evictable_pages)

    def allocate(self) -> int:
        """Return an unshared page. `available_page_count` must be positive."""
        if self._free_pages:
            page = self._free_pages.pop()
        elif self._evictable_pages and len(self.reference_counts) >= self.eviction_threshold:
            page, _ = self._evictable_pages.popitem(last=False)
            self._remove_from_index(page)
        else:
            page = len(self.reference_counts)
            self.reference_counts.append(0)
        self.reference_counts[page] = 1
        return page

    def acquire(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.reference_counts[page] += 1
            self._evictable_pages.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page, from the last."""
        for page in reversed(pages):
            self.reference_counts[page] -= 1
            if self.reference_counts[page] == 0 and page in self._indexed:
                self._evictable_pages[page] = None
            elif self.reference_counts[page] == 0:
                self._free_pages.append(page)

    def find_prefix(self, tokens: Sequence[int], max_length: int) -> PrefixMatch:
        """Return the longest indexed prefix of `tokens[:max_length]`."""
        pages: list[int] = []
        for start in range(0, max_length, self.page_size):
            page_tokens = tuple(tokens[start : min(start + self.page_size, max_length)])
            length, page = self._find_child(pages[-1] if pages else _ROOT, page_tokens)
            if page is None or length < self.page_size:
                return PrefixMatch(pages, page, length)
            pages.append(page)
        return PrefixMatch(pages, None, 0)

    def index_prefix(self, tokens: Sequence[int], length: int, pages: Sequence[int]) -> None:
        """Index the pages that hold `tokens[:length]`, up to the first duplicate of another."""
        parent = _ROOT
        for start, page in zip(range(0, length, self.page_size), pages, strict=False):
            page_tokens = tuple(tokens[start : min(start + self.page_size, length)])
            if self._add_to_index(parent, page_tokens, page) != page:
                return
            parent = page

    def release_to_cache(self, tokens: Sequence[int], length: int, pages: Sequence[int]) -> None:
        """Release a sequence's pages, and keep `tokens[:length]` for later requests."""
        path: list[int] = []
        for start, page in zip(range(0, length, self.page_size), pages, strict=False):
            page_tokens = tuple(tokens[start : min(start + self.page_size, length)])
            path.append(self._add_to_index(path[-1] if path else _ROOT, page_tokens, page))
        # The path may pass through other sequences' pages, which then count as used too.
        self.acquire(path)
        self.release(pages)
        self.release(path)

    def _find_child(self, parent: int, page_tokens: PageTokens) -> tuple[int, int | None]:
        """Return the longest common prefix with a child of `parent`, and that child."""
        children = self._children.get(parent, [])
        index = bisect.bisect_left(children, (page_tokens,))
        if index < len(children) and children[index][0][: len(page_tokens)] == page_tokens:
            return len(page_tokens), children[index][1]
        best: tuple[int, int | None] = 0, None
        for child_tokens, child in children[max(index - 1, 0) : index + 1]:
            pairs = enumerate(zip(child_tokens, page_tokens, strict=False))
            length = next((offset for offset, (a, b) in pairs if a != b), len(child_tokens))
            best = (length, child) if length > best[0] else best
        return best

    def _add_to_index(self, parent: int, page_tokens: PageTokens, page: int) -> int:
        """Return the indexed page that holds `page_tokens`: `page`, unless it is a duplicate."""
        if self._indexed.get(page) == (parent, page_tokens):
            return page
        if page in self._indexed:  # it has gained tokens since
            self._remove_from_index(page)
        length, duplicate = self._find_child(parent, page_tokens)
        if duplicate is not None and length == len(page_tokens):
            return duplicate
        bisect.insort(self._children.setdefault(parent, []), (page_tokens, page))
        self._indexed[page] = parent, page_tokens
        return page

    def _remove_from_index(self, page: int) -> None:
        assert not self._children.get(page), f"page {page} is not a leaf"
        parent, page_tokens = self._indexed.pop(page)
        siblings = self._children[parent]
        del siblings[bisect.bisect_left(siblings, (page_tokens, page))]
