"""Programs that tests run. `deploy/dev test` installs them."""

import os
import shutil
import sys
from pathlib import Path


def program(name):
    folders = [str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join(folders))
    assert found, f"{name} is missing: `deploy/dev test` installs it"
    return found
