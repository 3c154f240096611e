import socket


def resolve_only_numbers(monkeypatch, names):
    """No lookup leaves this machine."""
    real = socket.getaddrinfo

    def numeric(host, port, family=0, kind=0, protocol=0, flags=0):
        return real(names.get(host, host), port, family, kind, protocol, socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", numeric)
