"""The code in the docs, so that tests run what readers copy."""

import re

from tests.harness.system import ROOT


def samples(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
