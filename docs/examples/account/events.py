"""All that leaves the service. Addresses are masked before they become a field."""

from tidings import Audience, Notification


class NewSignIn(
    Notification,
    name="account.security.new_sign_in",
    audience=Audience.WEBHOOKS,
    subtype="security",
    message="New sign-in to your account",
):
    """Someone signed in on a device that you had not used before."""

    network: str


class AddressChanged(
    Notification,
    name="account.security.address_changed",
    audience=Audience.WEBHOOKS,
    subtype="security",
    message="Your mail address was changed",
):
    previous: str | None
    current: str


class QuotaExhausted(
    Notification,
    name="account.quota.exhausted",
    audience=Audience.OWNER,
    message="Your quota is used up",
):
    plan: str


EVENTS = [NewSignIn, AddressChanged, QuotaExhausted]
