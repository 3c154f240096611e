"""What users do in the knowledge service."""

from tests.harness.waiting import eventually

CONNECTIONS = "/api/v1/source-connections"
COUNTS = [
    "observed",
    "unchanged",
    "added",
    "updated",
    "over_limit",
    "missing",
    "skipped",
    "planned_uploads",
]


def counts(scan):
    """Those that are not zero."""
    return {name: scan[name] for name in COUNTS if scan[name]}


class Source:
    """One connection, as `client` uses it."""

    def __init__(self, client, connection_id):
        self.client = client
        self.id = connection_id
        self.url = f"{CONNECTIONS}/{connection_id}"

    @classmethod
    async def connect(cls, replica, path, kind="folder", tenant="acme", **fields):
        body = {"name": "Docs", "kind": kind, "path": str(path), "tenant_id": tenant, **fields}
        operator = replica.client("ops", "hq", ["operator"])
        response = await operator.post(CONNECTIONS, json={"owner_id": "alice"} | body)
        assert response.status_code == 201, response.text
        return cls(replica.client("alice", tenant), response.json()["id"])

    async def get(self, path="", **params):
        return (await self.client.get(self.url + path, params=params)).raise_for_status().json()

    async def trigger(self):
        response = await self.client.post(f"{self.url}/scan")
        assert response.status_code == 202, response.text
        return response.json()["id"]

    async def ended(self, scan_id):
        async def over():
            scan = await self.get(f"/scans/{scan_id}")
            return scan["finished_at"] and scan

        return await eventually(over)

    async def scan(self):
        return await self.ended(await self.trigger())

    async def apply(self, scan):
        return await self.client.post(f"{self.url}/scans/{scan['id']}/apply")

    async def items(self):
        found = (await self.get("/items", limit=200))["items"]
        return {item["title"]: (item["state"], item["version"]) for item in found}

    async def search(self, text):
        response = await self.client.get("/api/v1/knowledge/search", params={"q": text})
        return [hit["title"] for hit in response.raise_for_status().json()["items"]]
