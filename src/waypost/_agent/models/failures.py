"""What to do about an error from a provider: ask again, or stop and say what to put right."""

from __future__ import annotations

import re

from waypost._agent.models.base import Transient
from waypost._dialects.complaints import (
    RequestRefused,
    complaint_of,
    is_against_policy,
    is_bad_generation,
    is_out_of_money,
    status_of,
)

_PASSING_STATUSES = (408, 409, 424, 429, 498, 499)  # 424 is Bedrock's failed model, and 498 Groq's lack of capacity
_WANTS_RESPONSES = re.compile(r"v1/responses|Responses API", re.IGNORECASE)


def refusal_of(error: Exception, said: str, model: str, key_variable: str) -> RequestRefused | None:
    """The error to stop with, or None if the same request may yet succeed.

    Args:
        error: What the SDK or the stream raised.
        said: Its text, with secrets hidden.
        model: `PROVIDER:NAME`.
        key_variable: Where the key comes from.
    """
    status = status_of(error)
    complaint = complaint_of(error)
    dialect, _, name = model.partition(":")
    refused = f"{model} refused the request"
    if complaint and complaint.kind in ("too_long", "too_large"):
        return RequestRefused(f"{model} refused the prompt as {complaint.kind.replace('_', ' ')}: {said}", complaint)
    if is_out_of_money(error):
        cause = "because a spending cap is reached or the credit is used up"
        return RequestRefused(
            f"{refused}, {cause}: {said}. It was not retried. Raise the cap or add credit, then resume."
        )
    if is_against_policy(error):
        return RequestRefused(f"{refused} under its usage policy: {said}. Rewind to before the cause, or change model.")
    if status in (401, 403):
        return RequestRefused(f"{model} refused the key: {said}. Check {key_variable}, then resume.")
    if dialect == "openai" and _WANTS_RESPONSES.search(said):
        return RequestRefused(f"{refused}: {said}. Use the model openai-responses:{name} instead, in a new run.")
    is_bad_request = status is not None and status < 500 and status not in _PASSING_STATUSES
    if complaint or isinstance(error, TypeError) or (is_bad_request and not is_bad_generation(error)):
        return RequestRefused(f"{refused}: {said}. Put that right, then resume.", complaint)
    return None


def transient_of(error: Exception, said: str, silence_seconds: float | None) -> Transient:
    """`silence_seconds` is the limit that was in force, or None if the user's own timeout was."""
    header = getattr(getattr(error, "response", None), "headers", {}).get("retry-after", "")
    after = float(header) if re.fullmatch(r"\d+(\.\d+)?", header) else 0.0
    if silence_seconds and "ReadTimeout" in (type(error).__name__, type(error.__cause__).__name__):
        said = f"it sent nothing for {silence_seconds:g} s, which is the limit (WAYPOST_SILENCE_SECONDS)"
        return Transient(said, timed_out=True)
    return Transient(said, after, timed_out="Timeout" in type(error).__name__)
