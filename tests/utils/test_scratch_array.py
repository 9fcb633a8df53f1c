import pytest

import dynrecon as dr
from dynrecon.utils.scratch_array import allocate_scratch_array


def test_array_larger_than_the_disk_is_refused():
    with pytest.raises(dr.InputError, match="Set TMPDIR"):
        allocate_scratch_array((1 << 30, 1 << 30))
