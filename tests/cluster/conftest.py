"""The tests use the current kubeconfig and WATCHDOG_IMAGE. CLUSTER_VLLM=node puts real vLLM in the pods."""

import pytest

from tests.cluster.kube import Namespace
from tests.cluster.servers import image
from tests.support.waiting import need_program


@pytest.fixture(scope="session")
def new_namespace(tmp_path_factory):
    need_program("kubectl")
    need_program("helm")
    image()
    return lambda **options: Namespace(tmp_path_factory.mktemp("namespace"), **options)


@pytest.fixture
def namespace(new_namespace, cleanup):
    return cleanup(new_namespace())
