import pytest
from deploy.support import Federation

import fedcontract as fc

collect_ignore = ["client_process.py"]


@pytest.fixture
def federation():
    with Federation() as federation:
        yield federation


@pytest.fixture
def authority(tmp_path):
    return fc.deploy.Authority(tmp_path / "certs")
