"""Finds services by name, through entry points, so that the library imports none of them."""

from importlib.metadata import entry_points

from tidings.errors import SetupError
from tidings.runtime.service import Service

_GROUP = "tidings.services"


def installed_services() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def load_service(name: str) -> Service:
    if name not in installed_services():
        raise SetupError(
            f"There is no service {name!r}. Installed: {', '.join(installed_services())}"
        )
    service = entry_points(group=_GROUP)[name].load()
    if not isinstance(service, Service) or service.name != name:
        raise SetupError(f"The entry point {name!r} must be a tidings.Service of that name")
    return service
