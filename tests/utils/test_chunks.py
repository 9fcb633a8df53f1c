import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dynrecon.utils.chunks import find_contiguous_ranges, split_into_chunks


@given(st.integers(0, 30), st.lists(st.integers(1, 4), max_size=2), st.integers(1, 40))
def test_chunks_cover_indices_and_respect_chunk_size(row_count, row_shape, chunk_size):
    indices = np.arange(row_count)[::-1]
    chunks = split_into_chunks(indices, row_shape, chunk_size)
    row_size = np.prod(row_shape)
    assert list(itertools.chain(*chunks)) == list(indices)
    assert all(len(chunk) == 1 or 0 < len(chunk) * row_size <= chunk_size for chunk in chunks)
    assert all((len(chunk) + 1) * row_size > chunk_size for chunk in chunks[:-1])


@given(st.lists(st.integers(0, 6)), st.sampled_from([None, 1, 3]))
def test_contiguous_ranges_are_maximal_and_cover_indices(indices, period):
    ranges = find_contiguous_ranges(np.array(indices, int), period)
    period = period or 100
    assert list(itertools.chain(*ranges)) == indices
    assert all(index_range[0] // period == index_range[-1] // period for index_range in ranges)
    assert all(first.stop != second.start or second.start % period == 0 for first, second in itertools.pairwise(ranges))
