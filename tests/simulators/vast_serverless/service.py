"""The serverless calls of the account's API, and the router's."""

import itertools
import re
import secrets
import threading
import time

from vastai.api.query import offers_alias, offers_fields, offers_mult, parse_query

from tests.simulators.vast import market, query, replies
from tests.simulators.vast.replies import Refusal, Reply
from tests.simulators.vast_serverless import authority

USER_ID = 1
# What Vast uses for a field that is left out.
DEFAULTS = {"min_load": 1, "cold_workers": 5, "cold_mult": 2.5, "max_workers": 20}
# Call: method, path, and whether it takes the account's key.
ROUTES = {
    "add_template": ("POST", r"/api/v0/template/", True),
    "templates": ("GET", r"/api/v0/template/", True),
    "delete_template": ("DELETE", r"/api/v0/template/", True),
    "add_endpoint": ("POST", r"/api/v0/endptjobs/", True),
    "endpoints": ("GET", r"/api/v0/endptjobs/", True),
    "delete_endpoint": ("DELETE", r"/api/v0/endptjobs/(\d+)/", True),
    "add_group": ("POST", r"/api/v0/workergroups/", True),
    "groups": ("GET", r"/api/v0/workergroups/", True),
    "workers": ("POST", r"/get_endpoint_workers/", True),
    "route": ("POST", r"/route/", False),
    "root": ("GET", r"/static/jvastai_root\.cer", False),
    "sign_cert": ("POST", r"/api/v0/sign_cert/", False),
    "pubkey": ("GET", r"/pubkey/", False),
    "worker_status": ("POST", r"/worker_status/", False),
    "delete_requests": ("POST", r"/delete_requests/", False),
}


def _require(condition, message):
    if not condition:
        raise Refusal(replies.error(400, "invalid_args", message))


class Service:
    def __init__(self, sim, account):
        self._sim, self._account = sim, account
        self._ids, self._requests = itertools.count(1), itertools.count(1)
        self._lock = threading.Lock()

    def answer(self, request):
        for call, (method, path, takes_key) in ROUTES.items():
            path = path.replace("workergroups", self._sim.groups_path)
            if method == request.method and (match := re.fullmatch(path, request.path)):
                request.call, request.target = call, match.lastindex and match[1]
                return self._serve(request, takes_key)
        return self._account(request)

    def _serve(self, request, takes_key):
        self._sim.requests.append(request)
        fault = self._sim.strikes("service", request.call)
        if fault == "reset" or isinstance(fault, Reply):
            return replies.reset() if fault == "reset" else fault
        if takes_key and request.key != self._sim.api_key:
            return replies.auth_failure("404" if request.path.startswith("/api") else "401")
        try:
            reply = getattr(self, request.call)(request)
        except Refusal as refusal:
            reply = refusal.reply
        return replies.reset() if fault == "lost" else reply

    def add_template(self, request):
        _require(len(request.fields["onstart"]) <= 16384, "onstart is too long")
        # The command line sets both. Whether one is enough is not known.
        _require(request.fields["runtype"] != "ssh" or request.fields.get("use_ssh"), "no use_ssh")
        made = {"id": next(self._ids), "hash_id": secrets.token_hex(16)}
        self._sim.templates.append({**request.fields, **made, "creator_id": USER_ID})
        return replies.success(template=made)

    def templates(self, request):
        filters = request.parameter("select_filters", {})
        rows = [row for row in self._sim.templates if query.matches(row, filters)]
        if not rows:
            return Reply({"success": False, "msg": "No templates found"})
        return replies.success(templates_found=len(rows), templates=rows)

    def delete_template(self, request):
        self._sim.templates.remove(self._find(self._sim.templates, request.fields["template_id"]))
        return replies.success()

    @staticmethod
    def _find(rows, id):
        found = [row for row in rows if row["id"] == id]
        _require(found, f"no such id: {id}")
        return found[0]

    def add_endpoint(self, request):
        _require(re.fullmatch(r"[\w-]{1,255}", request.fields["endpoint_name"]), "bad name")
        _require(request.fields.get("autoscaler_instance") == "prod", "no autoscaler_instance")
        return replies.success(result=self.new_endpoint(request.fields)["id"])

    def new_endpoint(self, fields):
        made = {"id": next(self._ids), "api_key": secrets.token_hex(32), "user_id": USER_ID}
        self._sim.endpoints.append({**DEFAULTS, **fields, **made, "created_at": time.time()})
        return self._sim.endpoints[-1]

    def endpoints(self, request):
        if not self._sim.endpoints:
            return replies.error(400, "invalid_args", f"No endpoints for user {USER_ID} found.")
        return replies.success(results=self._sim.endpoints)

    def delete_endpoint(self, request):
        sim = self._sim
        endpoint = self._find(sim.endpoints, request.target_id)
        sim.endpoints.remove(endpoint)
        sim.groups[:] = [group for group in sim.groups if group["endpoint_id"] != endpoint["id"]]
        workers = sim.workers(endpoint)
        failed = [worker for worker in workers if sim.strikes("service", "destroy_worker")]
        deleted = [worker for worker in workers if worker not in failed]
        for worker in deleted:
            worker.destroy(by="autoscaler")
        return replies.success(
            deleted_workers=[each.id for each in deleted],
            failed_workers=[each.id for each in failed],
        )

    def add_group(self, request):
        fields = request.fields
        self._find(self._sim.endpoints, fields["endpoint_id"])
        ids = [
            row["id"] for row in self._sim.templates if row["hash_id"] == fields["template_hash"]
        ]
        _require(ids and fields.get("search_params"), "needs a template and search_params")
        _require(fields.get("autoscaler_instance") == "prod", "no autoscaler_instance")
        # Vast's own parser reads the text.
        search = parse_query(fields["search_params"], {}, offers_fields, offers_alias, offers_mult)
        made = {"id": next(self._ids), "template_id": ids[0], "search_query": search}
        self._sim.groups.append({**fields, **made})
        return replies.success(id=made["id"])

    def groups(self, request):
        return replies.success(results=self._sim.groups)

    def workers(self, request):
        workers = self._sim.workers(self._find(self._sim.endpoints, request.fields["id"]))
        return Reply([{"id": each.id, "status": each.state, "cur_load": 0} for each in workers])

    def route(self, request):
        fields = request.fields
        named = [row for row in self._sim.endpoints if row["endpoint_name"] == fields["endpoint"]]
        if not named or not request.key == fields["api_key"] == named[0]["api_key"]:
            return Reply("invalid api_key", 401)
        place = fields["request_idx"] or next(self._requests)
        reply = {"endpoint": fields["endpoint"], "request_idx": place}
        with self._lock:
            workers = self._sim.workers(named[0])
            free = [each for each in workers if each.state == "IDLE" and not each.sessions()]
            if not free:
                self._recruit(named[0], workers)
                return Reply({**reply, "status": f"{len(workers)} workers, none is ready"})
        url = free[0].url
        grant = {"url": url, "cost": fields["cost"], "reqnum": next(self._requests)}
        return Reply({**reply, **grant, "signature": authority.sign_url(url)})

    def _recruit(self, endpoint, workers):
        """One at a time. A worker in error is replaced."""
        sim = self._sim
        for worker in workers:
            if worker.state == "ERROR":
                worker.destroy(by="autoscaler")
        workers = sim.workers(endpoint)
        if len(workers) >= endpoint["max_workers"] or any(w.state == "LOADING" for w in workers):
            return
        for group in (each for each in sim.groups if each["endpoint_id"] == endpoint["id"]):
            for offer in sorted(sim.offers, key=lambda offer: offer["dph_total"]):
                fits = query.matches(market._as_filtered(offer), group["search_query"])
                if fits and all(each.offer["id"] != offer["id"] for each in sim.instances):
                    sim.recruit(offer, endpoint, self._find(sim.templates, group["template_id"]))
                    return

    def root(self, request):
        return Reply(self._sim.authority.root)

    def sign_cert(self, request):
        _require(self._sim.find(int(request.query["instance_id"])), "no such instance")
        return Reply(self._sim.authority.sign_request(request.body))

    def pubkey(self, request):
        return Reply(authority.router_public_key())

    def worker_status(self, request):
        if worker := self._sim.find(request.body["id"]):
            worker.reported(request.body)
        return Reply({})

    def delete_requests(self, request):
        return Reply({})
