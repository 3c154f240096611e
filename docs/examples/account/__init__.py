"""An example service. Run it with: deploy/dev up --with docs/examples/account"""

from account.events import EVENTS
from account.installs import ProjectInstall, list_installs
from account.quota import REFILL, use_quota
from account.security import change_address, record_sign_in
from tidings import Service

service = Service(
    "account",
    migrations="account.revisions",
    events=EVENTS,
    jobs=[ProjectInstall],
    periodic=[REFILL],
    routes=[record_sign_in, change_address, use_quota, list_installs],
)
