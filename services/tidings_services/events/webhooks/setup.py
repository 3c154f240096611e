from tidings import Runtime
from tidings_services.events.webhooks.job import QUEUE, DeliverWebhook
from tidings_services.events.webhooks.recovery import RecoverDeliveries
from tidings_services.events.webhooks.sender import Sender
from tidings_services.events.webhooks.settings import WebhookSettings
from tidings_services.events.webhooks.signing import Keyring


def set_up_webhooks(runtime: Runtime) -> None:
    settings = runtime.configure(WebhookSettings)
    runtime.provide(Keyring(settings.encryption_key))
    runtime.on_closing(runtime.provide(Sender(settings)).close)
    runtime.jobs.add(DeliverWebhook, RecoverDeliveries)
    runtime.jobs.queues[QUEUE] = 400
