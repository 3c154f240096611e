import itertools
import os
import socket

# Below the ephemeral range, so that no outgoing connection takes a stopped server's port.
_ports = itertools.cycle(range(start := 25000 + os.getpid() % 25 * 300, start + 300))


def free_port():
    for port in itertools.islice(_ports, 300):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
    raise RuntimeError("no free port")
