"""The catalogs that sources have announced. Each is immutable, so any may be cached."""

from tidings.database.pool import Database
from tidings.events.catalog import Catalog, catalog_hash, decode_catalog

_KEEP = "insert into catalog (source, hash, body) values ($1, $2, $3) on conflict do nothing"
_BY_HASH = "select body from catalog where source = $1 and hash = $2"
_NEWEST = "select body from catalog where source = $1 order by first_seen_at desc limit 1"


class Catalogs:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: dict[tuple[str, str], Catalog] = {}

    async def keep(self, catalog: Catalog, encoded: bytes) -> str:
        """Returns the catalog's hash, once it is committed."""
        key = catalog.source, catalog_hash(encoded)
        await self._database.execute(_KEEP, *key, encoded)
        self._known[key] = catalog
        return key[1]

    async def find(self, source: str, wanted_hash: str | None) -> Catalog | None:
        """Without a hash, the source's newest catalog."""
        if wanted_hash is None:
            body = await self._database.fetchval(_NEWEST, source)
            return decode_catalog(body) if body else None
        key = source, wanted_hash
        if key not in self._known and (body := await self._database.fetchval(_BY_HASH, *key)):
            self._known[key] = decode_catalog(body)
        return self._known.get(key)
