"""Which addresses a webhook may go to. The lists are ours: Python's change between its patches."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from tidings_services.events.webhooks.settings import Network

_GLOBAL_V6 = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
_NOT_PUBLIC = [
    ip_network(text)
    for text in [
        *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16"),  # this host and this link
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),  # private and shared
        *("192.0.0.0/24", "198.18.0.0/15", "2001::/23"),  # protocols' own, Teredo among them
        *("192.88.99.0/24", "2002::/16"),  # 6to4, which tunnels to any IPv4 address
        *("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32", "3fff::/20"),
        "224.0.0.0/3",  # multicast, reserved and broadcast
        "168.63.129.16/32",  # Azure's address for the host of a virtual machine
    ]
]


def is_allowed(text: str, opened: Sequence[Network] = ()) -> bool:
    """Whether the IP address is public, or in a range that was opened on purpose."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = IPv4Address(address.packed[-4:])
    if any(address in network for network in opened):
        return True
    routable = address.version == 4 or address in _GLOBAL_V6
    return routable and not any(address in network for network in _NOT_PUBLIC)
