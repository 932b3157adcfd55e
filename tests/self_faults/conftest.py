import pytest


@pytest.fixture
def busy(server):
    server.generate()
    return server
