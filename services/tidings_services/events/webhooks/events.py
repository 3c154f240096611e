from tidings import Audience, Notification


class WebhookDisabled(
    Notification,
    name="events.webhook.disabled",
    audience=Audience.WEBHOOKS,
    subtype="webhook_status",
    message={"en": "Webhook disabled", "zh-CN": "Webhook 已停用"},
):
    """One of your endpoints answered 410 (`gone`), or has failed for five days (`failing`)."""

    reason: str
