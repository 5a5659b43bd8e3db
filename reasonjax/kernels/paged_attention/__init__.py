"""Attention over a paged KV cache, for prefill and decoding."""

from reasonjax.kernels.paged_attention.dispatch import copy_pages, paged_attention, write_pages
from reasonjax.kernels.paged_attention.reads import (
    PageReads,
    Segment,
    build_page_reads,
    drop_invisible_reads,
)

__all__ = [
    "PageReads",
    "Segment",
    "build_page_reads",
    "copy_pages",
    "drop_invisible_reads",
    "paged_attention",
    "write_pages",
]
