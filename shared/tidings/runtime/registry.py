"""Finds services by name, through entry points, so that the library imports none of them."""

import pkgutil
import sys
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from tidings.errors import DeclarationError, SetupError
from tidings.events.catalog_file import read_catalog_file
from tidings.runtime.service import Service
from tidings.runtime.site import Site

_GROUP = "tidings.services"


def installed_services() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def load_service(target: str) -> Service | Site:
    """An installed service's name, `module`, `module:attribute`, `file.py` or `catalog.toml`."""
    try:
        service = _from_file(Path(target)) if is_catalog_file(target) else _from_code(target)
        if isinstance(service, Site):
            return service
        service.source("en", service.jobs)  # Shows its mistakes before anything starts.
    except (OSError, ModuleNotFoundError, DeclarationError) as error:
        raise SetupError(f"Cannot load {target}:\n{error}") from error
    return replace(service, loaded_as=target)


def is_catalog_file(target: str) -> bool:
    return target.lower().endswith(".toml")


def _from_file(path: Path) -> Service:
    name, declarations = read_catalog_file(path.read_bytes())
    return Service(name, events=declarations)


def _from_code(target: str) -> Service | Site:
    if target in installed_services():
        module, _, attribute = entry_points(group=_GROUP)[target].value.partition(":")
    else:
        place, _, attribute = target.partition(":")
        path = Path(place.removesuffix(".py")).absolute()
        sys.path.insert(0, str(path.parent))
        module = path.name
    try:
        found = getattr(pkgutil.resolve_name(f"{module}:"), attribute or "service", None)
    except (ModuleNotFoundError, ValueError) as error:
        if isinstance(error, ModuleNotFoundError) and not module.startswith(error.name or ""):
            raise
        if isinstance(error, ValueError) and module.replace(".", "").isidentifier():
            raise
        raise SetupError(
            f"There is no service {target!r}. Installed: {', '.join(installed_services())}."
            " Name one of your own by its module, its file, or its catalog file."
        ) from None
    if not isinstance(found, Service | Site):
        raise SetupError(f"{target} has no `{attribute or 'service'} = tidings.Service(...)`")
    return found
