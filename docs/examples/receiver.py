"""A webhook receiver. Run: WEBHOOK_SECRET=whsec_... python receiver.py 8080"""

import os
import sys

from aiohttp import web
from standardwebhooks import Webhook, WebhookVerificationError

webhook = Webhook(os.environ["WEBHOOK_SECRET"])
seen: set[str] = set()  # In production, a unique column, written with the event's effect.


async def receive(request: web.Request) -> web.Response:
    try:
        event = webhook.verify(await request.read(), dict(request.headers))
    except WebhookVerificationError:
        return web.Response(status=401)
    if event["id"] not in seen:
        seen.add(event["id"])
        print(event["type"], event["data"], flush=True)
    return web.Response(status=204)


app = web.Application()
app.router.add_post("/", receive)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
