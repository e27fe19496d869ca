"""Fixtures that start parameter servers, and leave none behind."""

import contextlib

import pytest

from harness.servers import Servers


@pytest.fixture
def servers():
    """Starts servers of the test's own: `servers(2, tmp_path)`. It takes what `Servers` does."""
    with contextlib.ExitStack() as started:
        yield lambda *arguments, **keywords: started.enter_context(Servers(*arguments, **keywords))


@pytest.fixture(scope="session")
def shared_servers():
    """Two servers without folders, for tests that leave them running and name their own tables."""
    with Servers(2) as servers:
        yield servers
