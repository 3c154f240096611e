from tidings.events.catalog import Catalog
from tidings.ops.views import CatalogView, EventDescription


def catalog_view(catalog: Catalog, its_hash: str) -> CatalogView:
    events = [
        EventDescription(
            name,
            event.event_type,
            event.audience,
            event.description,
            {key: field.type for key, field in event.fields.items()},
            event.mail_cap,
        )
        for name, event in sorted(catalog.events.items())
    ]
    return CatalogView(catalog.source, its_hash, events, catalog.subscriptions)
