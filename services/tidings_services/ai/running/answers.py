"""What a call to the gateway comes to."""

from typing import NamedTuple

from tidings_services.ai.endings import Code, FinishReason


class Finish(NamedTuple):
    reason: FinishReason
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Fault(NamedTuple):
    code: Code
    cause: str
    """For the attempt's record, in our own words: a gateway's may quote the prompt or the key."""
    retry_after: float | None = 0
    """None if trying again cannot help."""
