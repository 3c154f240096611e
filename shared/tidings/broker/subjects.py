"""Every subject, stream and header name, and which of them a service's NATS user may use."""

import re

STORE = "events"
"""The service that stores events, and the only one that manages streams and consumers."""

MONITOR = "monitor"
"""The NATS user for people: it can watch every subject, and change nothing."""

TOKEN = re.compile(r"[a-z0-9_-]{1,63}")

EVENTS_STREAM = "TIDINGS_EVENTS"
DELIVERIES_STREAM = "TIDINGS_DELIVERIES"
RECEIPTS_STREAM = "TIDINGS_RECEIPTS"

EVENTS = "tidings.events."
CATALOGS = "tidings.catalogs."
DELIVERIES = "tidings.deliveries."
RECEIPTS = "tidings.receipts."

MESSAGE_ID_HEADER = "Nats-Msg-Id"
TRACE_HEADER = "traceparent"
CATALOG_HEADER = "Tidings-Catalog"
SUBSCRIBERS_HEADER = "Tidings-Subscribers"
AFTER_HEADER = "Tidings-After"


def event(name: str, receiver: str = STORE) -> str:
    return EVENTS + name if receiver == STORE else f"{DELIVERIES}{receiver}.{name}"


def catalog(source: str) -> str:
    return CATALOGS + source


def receipts(sender: str, receiver: str) -> str:
    return f"{RECEIPTS}{sender}.{receiver}"


def reply_prefix(service: str) -> str:
    return f"_INBOX_{service}"


def permissions(service: str) -> dict[str, list[str]]:
    """The `permissions` block of a service's user in the NATS configuration."""
    if service == MONITOR:
        # No CONSUMER.CREATE: with it, one can also change the consumer that a service pulls from.
        reads = ["INFO", "STREAM.NAMES", "STREAM.LIST", "STREAM.INFO.*", "STREAM.MSG.GET.*"]
        reads += ["CONSUMER.NAMES.*", "CONSUMER.LIST.*", "CONSUMER.INFO.*.*"]
        return {"publish": [f"$JS.API.{r}" for r in reads], "subscribe": ["tidings.>", "_INBOX.>"]}
    subscribe = [f"{reply_prefix(service)}.>", receipts(service, "*")]
    own = [f"{EVENTS}{service}.>", catalog(service)]
    if service == STORE:
        publish = [*own, f"{DELIVERIES}>", receipts("*", STORE), "$JS.API.>", "$JS.ACK.>"]
    else:
        consumer = f"{DELIVERIES_STREAM}.{service}"
        publish = [
            *own,
            receipts(STORE, service),
            f"$JS.API.CONSUMER.MSG.NEXT.{consumer}",
            f"$JS.API.CONSUMER.INFO.{consumer}",
            f"$JS.ACK.{consumer}.>",
            # Newer servers can put a domain and an account hash before the stream's name.
            f"$JS.ACK.*.*.{consumer}.>",
        ]
    return {"publish": publish, "subscribe": subscribe}
