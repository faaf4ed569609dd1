import functools
import os
from pathlib import Path

import pytest
from pool import Pool

BACKENDS = os.environ.get("GNNSCATTER_TEST_BACKENDS", "shm,torch").split(",")


# These are about the transports. The others run on the second one only in `make test-all`.
ON_EVERY_TRANSPORT = ("comm", "conformance", "faults", "in_flight", "ops", "traffic")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        is_second = given.get("backend") in BACKENDS[1:]
        if is_second and item.path.stem.removeprefix("test_") not in ON_EVERY_TRANSPORT:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def pool():
    ranks = Pool()
    yield ranks
    ranks.close()


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def run(pool, backend):
    """`run(fn, size, *args, **init_options)`, once per transport."""
    return functools.partial(pool.run, backend=backend)


@pytest.fixture(scope="session")
def data():
    """The folder of real graphs, which are not part of the repository."""
    if not (folder := os.environ.get("GNNSCATTER_DATA")):
        pytest.skip("needs the real graphs: set GNNSCATTER_DATA to their folder")
    return Path(folder)
