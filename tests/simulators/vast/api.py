"""What stands before every call: routes, keys, rate limits and faults of the transport."""

import math
import re
import threading
import time

from tests.simulators.vast import changing, creating, listing, logs, market, query, replies
from tests.simulators.vast.replies import Refusal, Reply

# Call: method, path, handler, seconds between calls. Vast documents no gap for logs, attach,
# user and bulk destroy, so those four are cautious guesses.
ROUTES = {
    "search": ("POST", r"/api/v0/bundles/", market.search, 6),
    "create": ("PUT", r"/api/v0/asks/(\d+)/", creating.create, 4.5),
    "list": ("GET", r"/api/v1/instances/", listing.list_instances, 1),
    "old_list": ("GET", r"/api/v0/instances/", listing.old_list, 1),
    "show": ("GET", r"/api/v0/instances/(\d+)/", listing.show, 2),
    "destroy_one": ("DELETE", r"/api/v0/instances/(\d+)/", changing.destroy_one, 3),
    "destroy_bulk": ("DELETE", r"/api/v0/instances/", changing.destroy_bulk, 3),
    "update": ("PUT", r"/api/v0/instances/(\d+)/", changing.update, 1),
    "logs": ("PUT", r"/api/v0/instances/request_logs/(\d+)/", logs.request_logs, 2),
    "attach": ("POST", r"/api/v0/instances/(\d+)/ssh/", changing.attach, 2),
    "user": ("GET", r"/api/v0/users/current/", listing.user, 2),
    "charges": ("GET", r"/api/v0/charges/", listing.charges, 1),
    "secrets": ("GET", r"/api/v0/secrets/", listing.secrets, 5),
    "download": ("GET", r"/instance_logs/([0-9a-f]{64})\.log", logs.download, None),
}
BURST = 5


class Api:
    def __init__(self, sim):
        self._sim = sim
        self._buckets = {}
        self._lock = threading.Lock()
        self._client_is_dead = False

    def answer(self, request):
        sim = self._sim
        container = next((each for each in sim.instances if each.api_key == request.key), None)
        request.from_container = container is not None
        handler, gap = self._route(request)
        sim.requests.append(request)

        if request.path.startswith("/api/") and not request.path.endswith("/"):
            location = f"{sim.url}{request.path}/?{request.query_string}".rstrip("?")
            return Reply("", 308, {"Location": location})
        if not handler:
            return Reply("404 Not Found", 404)
        try:
            self._break_transport(request, container)
            if request.call != "download":
                self._check_key(request, container)
                self._check_rate(request, gap)
            # The SDK always sends a body with this type. Whether Vast needs one is not known.
            if (
                request.headers.get("Content-Type") == "application/json"
                and request.method != "GET"
            ):
                query.require(request.body is not None, "the body is not JSON")
            if sim.credit_left() <= 0:
                sim.run_out_of_credit()
            return handler(sim, request)
        except Refusal as refusal:
            return refusal.reply

    def _route(self, request):
        for call, (method, path, handler, gap) in ROUTES.items():
            if method == request.method and (match := re.fullmatch(path, request.path)):
                request.call, request.target = call, match.lastindex and match[1]
                return handler, gap
        return None, None

    def _break_transport(self, request, container):
        faults = self._sim.faults
        if faults.for_call(request, "client_killed"):
            self._client_is_dead = True
        if not container.reaches_api if container else self._client_is_dead:
            raise Refusal(replies.reset())
        if fault := faults.for_call(request, "gateway"):
            if fault.variant == "hang":
                fault.hold()
            is_page = fault.variant.isdigit()
            raise Refusal(replies.gateway_page(fault.variant) if is_page else replies.reset())
        if fault := faults.for_call(request, "throttle"):
            raise Refusal(replies.throttled(fault.variant, fault.seconds, fault.headers))

    def _check_key(self, request, container):
        if fault := self._sim.faults.for_call(request, "bad_key"):
            raise Refusal(replies.auth_failure(fault.variant))
        if container:
            on_itself = request.target == str(container.id)
            manages_itself = on_itself and request.call in ("destroy_one", "update", "show")
            # The live service lets a container's key list the whole account.
            if not (manages_itself or request.call in ("list", "old_list", "search")):
                raise Refusal(replies.auth_failure("out_of_scope"))
        elif request.key is None:
            if request.call != "search":
                raise Refusal(replies.auth_failure("no_header"))
        elif refusal := self._sim.refused_keys.get(request.key):
            if (refusal, request.call) != ("two_factor", "search"):
                raise Refusal(replies.auth_failure(refusal))
        elif request.key != self._sim.api_key and request.key not in self._sim.other_keys:
            raise Refusal(replies.auth_failure("404"))

    def _check_rate(self, request, gap):
        if not self._sim.rate_limits:
            return
        with self._lock:
            now, bucket = time.monotonic(), (request.key, request.call)
            tokens, counted_at = self._buckets.get(bucket, (BURST, now))
            tokens = min(BURST, tokens + (now - counted_at) / gap)
            if tokens < 1:
                raise Refusal(replies.throttled("live", math.ceil((1 - tokens) * gap), True))
            self._buckets[bucket] = tokens - 1, now
