import pytest

import gnnscatter as gs


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_transport_conforms(run, size):
    run(gs.testing.check_transport, size)
