"""Prints the addresses that node.sh needs, without tools that only Linux has.

Given the rendezvous host, it prints that host's address, this node's address, the interface to
train over, and 1 if this node is that host or else 0. It sends nothing to that host.
"""

import os
import socket
import sys
from typing import NoReturn

import psutil


def refuse(reason: str) -> NoReturn:
    print(f"node.sh: {reason}", file=sys.stderr)
    sys.exit(2)


def resolve(host: str) -> str:
    """The host's IPv4 address, which the other nodes must be able to reach too."""
    try:
        address = socket.gethostbyname(host)
    except (OSError, UnicodeError):
        refuse(f"{host} has no IPv4 address: check RENDEZVOUS.")
    # Debian maps a host's own name to 127.0.1.1.
    is_by_chance = address.startswith("127.") and host not in (address, "localhost")
    if is_by_chance and os.environ["NODES"] != "1" and not os.environ.get("LOCAL_ADDR"):
        refuse(f"{host} is {address} here: set RENDEZVOUS to its network address.")
    return address


def source_address(address: str) -> str:
    """The address from which this node reaches another. Connecting a UDP socket only routes it."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 1))
        except OSError:
            refuse(f"there is no route to {address}: check RENDEZVOUS and the network.")
        return probe.getsockname()[0]


def main() -> None:
    address = resolve(sys.argv[1])
    source = source_address(address)
    local = os.environ.get("LOCAL_ADDR") or source
    interfaces = {a.address: name for name, own in psutil.net_if_addrs().items() for a in own}
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or interfaces.get(local)
    if not interface:
        refuse(f"no interface has the address '{local}': set LOCAL_ADDR or GLOO_SOCKET_IFNAME.")
    print(address, local, interface, int(address in interfaces or address.startswith("127.")))


if __name__ == "__main__":
    main()
