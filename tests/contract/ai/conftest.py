import pytest

from tests.harness.contract import Contract
from tests.harness.provider import provider, skip_backoffs  # noqa: F401


@pytest.fixture
async def ai(system, provider):  # noqa: F811
    await skip_backoffs(await system.database("ai"))
    return await system.start("ai", **provider.settings())


@pytest.fixture
async def contract(ai):
    return await Contract.of(ai)


@pytest.fixture
def alice(contract):
    return contract.client()
