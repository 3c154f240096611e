import pytest

from tests.harness.contract import Contract


@pytest.fixture
async def contract(market):
    return await Contract.of(market)


@pytest.fixture
def alice(contract):
    return contract.client()


@pytest.fixture
def admin(contract):
    return contract.client("root", roles=["admin"])
