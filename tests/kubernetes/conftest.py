import pytest

from tests.kubernetes.mock_api import MockApi
from tests.kubernetes.pod import Container


@pytest.fixture
def api(tmp_path, cleanup):
    return cleanup(MockApi(tmp_path / "account"))


@pytest.fixture
def container(cleanup):
    return cleanup(Container())
