from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidings_services.events.webhooks.addresses import is_allowed

REFUSED = """
0.0.0.0 127.0.0.1 127.255.255.254 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254
100.64.0.1 100.100.100.200 192.0.0.192 198.18.0.1 203.0.113.5 224.0.0.1 255.255.255.255
168.63.129.16 :: ::1 ::ffff:127.0.0.1 ::ffff:a00:1 ::127.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1
2002:7f00:1:: 2001::1 2001:db8::1 fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff02::1
"""
PUBLIC = "1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"


def test_only_public_addresses_are_allowed():
    assert [text for text in REFUSED.split() if is_allowed(text)] == []
    assert [text for text in PUBLIC.split() if not is_allowed(text)] == []


@pytest.mark.parametrize(
    ("text", "allowed"), [("10.1.0.9", True), ("::ffff:10.1.0.9", True), ("10.2.0.9", False)]
)
def test_an_opened_range_opens_no_other(text, allowed):
    assert is_allowed(text, [ip_network("10.1.0.0/16")]) is allowed


@given(st.ip_addresses(v=4))
def test_an_address_has_one_verdict_however_it_is_wrapped(address):
    verdict = is_allowed(str(address))
    assert is_allowed(f"::ffff:{address}") == is_allowed(f"64:ff9b::{address}") == verdict
    assert not verdict or ip_address(address).is_global
