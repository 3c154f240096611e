import socket

NO_ANSWER = object()


def resolve_only_numbers(monkeypatch, names):
    """No lookup leaves this machine."""
    real = socket.getaddrinfo

    def numeric(host, port, family=0, kind=0, protocol=0, flags=0):
        if names.get(host) is NO_ANSWER:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return real(names.get(host, host), port, family, kind, protocol, socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", numeric)
