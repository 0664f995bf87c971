"""The log request, and the download of the snapshot that it leaves."""

import re
import secrets
import time
from dataclasses import dataclass

from tests.simulators.vast import query, replies
from tests.simulators.vast.replies import Reply

DEFAULT_TAIL, MAX_TAIL, MAX_LINE = 1000, 2000, 500
NOISE = "Connection closed by 203.0.113.9 port 51234 [preauth]"


@dataclass
class Upload:
    instance_id: int
    text: str
    early_reply: Reply | None = None  # What a download gets until the upload lands.
    polls_to_land: int = 0
    lands_at: float = 0


def request_logs(sim, request):
    rental = sim.find(request.target_id, destroyed_too=True)
    if not rental:
        return replies.error(404, "invalid_id", "Invalid instance id.")
    late, stale = (sim.faults.for_call(request, name) for name in ("log_late", "log_stale"))
    variants = {fault.variant for fault in (late, stale) if fault}
    if "no_url" in variants:
        return replies.success(msg="Log requested.")
    if "flood" in variants and rental.has_container:
        rental.write_log(f"{NOISE}\n" * stale.lines)

    upload = Upload(rental.id, _snapshot(rental, request.fields, variants))
    name = secrets.token_hex(32)
    earlier = [(key, old) for key, old in list(sim.uploads.items()) if old.instance_id == rental.id]
    if "older" in variants:
        upload.text = earlier[-1][1].text if earlier else ""
    if "reused_url" in variants and earlier:
        name, old = earlier[-1]
        upload.early_reply, upload.polls_to_land = Reply(old.text), stale.polls
    if variants & {"403", "404"}:
        upload.early_reply, upload.polls_to_land = _not_there(late.variant), late.polls
        upload.lands_at = float("inf") if late.seconds is None else time.monotonic() + late.seconds
    if rental.actual_status in ("offline", "unknown") and not rental.destroyed_at:
        upload.early_reply, upload.lands_at = _not_there("403"), float("inf")
    sim.uploads[name] = upload
    return replies.success(result_url=f"{sim.url}/instance_logs/{name}.log", msg="Log requested.")


def download(sim, request):
    if "Authorization" in request.headers:  # The bucket is not Vast's API, and must get no key.
        return Reply("<Error><Code>InvalidArgument</Code></Error>", 400)
    if not (upload := sim.uploads.get(request.target)):
        return _not_there("403")
    upload.polls_to_land -= 1
    if upload.polls_to_land >= 0 or time.monotonic() < upload.lands_at:
        return upload.early_reply
    return Reply(upload.text)


def _not_there(status):
    code = "AccessDenied" if status == "403" else "NoSuchKey"
    body = f"<Error><Code>{code}</Code></Error>"
    return Reply(body, int(status), {"Content-Type": "application/xml"})


def _snapshot(rental, options, variants):
    tail = str(options.get("tail", DEFAULT_TAIL))
    query.require(tail.isdecimal(), "tail must be a number")
    if options.get("daemon_logs") == "true":
        return f"C.{rental.id}: {rental.status_msg}\n"
    if not rental.has_container or "no_container" in variants:
        return f"Error response from daemon: No such container: C.{rental.id}\n"

    # Like Docker's, the log holds a line only once it is complete.
    lines = rental.log.split("\n")[:-1]
    if "noise" in variants:
        lines = [each for line in lines for each in (NOISE, line)] + [NOISE]
    lines = lines[max(0, len(lines) - min(int(tail), MAX_TAIL)) :]
    if pattern := options.get("filter"):
        try:
            lines = list(filter(re.compile(pattern).search, lines))
        except re.error:
            lines = []
    lines = [line[:MAX_LINE] + "\n" for line in lines]
    if "torn" in variants and lines:
        lines[-1] = lines[-1][: len(lines[-1]) // 2]
    return "".join(lines)
