"""What the API answers. Error texts are Vast's own, except where a comment says otherwise."""

import math
import time
from dataclasses import dataclass, field


@dataclass
class Reply:
    body: object = None  # Text is sent as it is; anything else as JSON.
    status: int | None = 200  # None resets the connection instead of answering.
    headers: dict = field(default_factory=dict)
    afterwards: object = None  # Called once the answer is on its way.


class Refusal(Exception):
    def __init__(self, reply):
        self.reply = reply


def error(status, code, message):
    return Reply({"success": False, "error": code, "msg": message}, status)


def success(**fields):
    return Reply({"success": True, **fields})


def reset():
    return Reply(status=None)


def gateway_page(status):
    page = f"<html><head><title>{status}</title></head><body><h1>{status}</h1></body></html>"
    return Reply(page, int(status), {"Content-Type": "text/html"})


def auth_failure(variant):
    # Of the two_factor text only three words are known, and of out_of_scope only the status.
    status, message = {
        "404": (404, "Invalid user key"),
        "401": (401, "Invalid user key"),
        "no_header": (403, "This action requires login."),
        "two_factor": (401, "This action requires Two Factor Authentication."),
        "session_expired": (404, "Session expired. Please log in again."),
        "out_of_scope": (401, "This key may not do that."),
    }[variant]
    return error(status, "auth_error", message)


def throttled(variant, seconds, headers):
    text = "API requests too frequent"
    body = {
        "live": {"error": "HTTPTooManyRequests", "msg": text, **_allowance(seconds, 5.0)},
        "detail": {"detail": f"{text} endpoint threshold=4.5"},
        "spec": error(429, "rate_limit_exceeded", f"{text} endpoint threshold=3.0").body,
        "text": text,
    }[variant]
    return Reply(body, 429, _limit_headers(seconds, 5) if headers else {})


def quota_exhausted(seconds, headers=True):
    body = {"error": "search_quota_exceeded", "msg": "Daily search row quota exhausted"}
    body |= _allowance(seconds, 20000)
    return Reply(body, 429, _limit_headers(seconds, 20000) if headers else {})


def _allowance(seconds, limit):
    return {"retry_after": seconds, "limit": limit, "remaining": 0}


def _limit_headers(seconds, limit):
    return {
        "Retry-After": math.ceil(seconds),
        "X-RateLimit-Limit": limit,
        "X-RateLimit-Remaining": 0,
        "X-RateLimit-Reset": math.ceil(time.time() + seconds),
    }


def offer_taken(variant, offer_id):
    if variant == "gpu_conflict":
        return Reply({"success": False, "msg": "GPU conflict: requesting already rented gpus"}, 400)
    if variant == "410":
        message = f"error 410/3907: no_such_ask Instance type {offer_id} is no longer available."
        return error(410, "no_such_ask", message)
    message = f"error 404/3603: no_such_ask Instance type by id {offer_id} is not available."
    return error(int(variant), "invalid_args", message)


def no_credit(variant="refuse"):
    if variant == "spend_rate_limit":  # Only the word itself is known.
        return Reply("spend_rate_limit", 400)
    return error(400, "insufficient_credit", "Your account lacks credit; see the billing page.")


def retired_list(status):
    message = "/api/v0/instances/ is deprecated. Use /api/v1/instances/ instead."
    return error(status, "deprecated_endpoint", message)


def no_such_instance(code="no_such_instance"):
    return error(404, code, "Instance not found.")  # Only the codes are known.


def invalid_request(message):
    return error(400, "invalid_request", message)
