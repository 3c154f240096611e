"""Finds services by name, through entry points, so that the library imports none of them."""

import pkgutil
import sys
from importlib.metadata import entry_points
from pathlib import Path

from tidings.errors import DeclarationError, SetupError
from tidings.runtime.service import Service
from tidings.runtime.site import Site

_GROUP = "tidings.services"


def installed_services() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def load_service(name: str) -> Service | Site:
    """By an installed service's name, or as `module:attribute` from the working directory."""
    if name in installed_services():
        target = entry_points(group=_GROUP)[name].value
    elif ":" in name:
        target = name
        sys.path.insert(0, str(Path.cwd()))
    else:
        raise SetupError(
            f"There is no service {name!r}. Installed: {', '.join(installed_services())}."
            " Name one of your own as module:attribute."
        )
    try:
        service = pkgutil.resolve_name(target)
    except (ModuleNotFoundError, DeclarationError) as error:
        raise SetupError(f"Cannot load {target}: {error}") from error
    if not isinstance(service, Service | Site):
        raise SetupError(f"{target} is not a tidings.Service")
    return service
