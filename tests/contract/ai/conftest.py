import pytest

from tests.harness.contract import Contract
from tests.harness.provider import provider  # noqa: F401


@pytest.fixture
async def ai(system, provider):  # noqa: F811
    return await system.start("ai", **provider.settings())


@pytest.fixture
async def contract(ai):
    return await Contract.of(ai)


@pytest.fixture
def alice(contract):
    return contract.client()
