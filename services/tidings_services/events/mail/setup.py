from tidings import Runtime
from tidings_services.events.mail.job import QUEUE, SendMail
from tidings_services.events.mail.settings import MailSettings
from tidings_services.events.mail.smtp import Smtp


def set_up_mail(runtime: Runtime) -> None:
    settings = runtime.configure(MailSettings)
    if settings.smtp_url:
        runtime.provide(Smtp(settings))
    # Even while mail is off: addresses that were confirmed earlier still get jobs.
    runtime.jobs.add(SendMail)
    runtime.jobs.queues[QUEUE] = 10
