"""RunPod's REST API v2 and its proxy, on loopback. A pod really runs its command, again and again.

A pod's `fate` is one of: run, wait (in STARTING), error, no_runtime (RUNNING, with no container).
"""

import datetime
import json
import re
import secrets
import time

from tests.simulators.exposed import BAD_GATEWAY, ExposedContainer
from tests.simulators.image import Gpu
from tests.simulators.service import Cut, Job, Service, timestamp
from tests.simulators.vast.replies import Refusal, Reply

POD = "/v2/pods/([^/]+)"
NOT_FOUND_PAGE = (404, b"<html><body><h1>404</h1></body></html>")
_FIELDS = "name image cloud disk gpu entrypoint cmd args env ports dataCenterIds registry startSsh"
_GPU_FIELDS = "id count minCudaVersion minRamPerGpu minVcpuCountPerGpu"
_NEVER_RUNNING = {"wait": "STARTING", "error": "ERROR", "no_runtime": "RUNNING"}


def catalog_entry(id, name, memory, secure, community, availability="HIGH", place="US-KS-2"):
    return {
        "id": id,
        "name": name,
        "memory": memory,
        "secure": bool(secure),
        "community": bool(community),
        "price": {"secure": secure, "community": community},
        "maxCount": {"secure": 8, "community": 4},
        "availability": availability,
        "dataCenters": [{"id": place, "availability": availability}],
        "cudaVersions": [{"version": "13.0", "available": availability != "NONE"}],
    }


def default_catalog():
    return [
        catalog_entry("NVIDIA GeForce RTX 4090", "RTX 4090", 24, 0.44, 0.31),
        catalog_entry("NVIDIA L4", "L4", 24, 0.39, None),
        catalog_entry("NVIDIA A40", "A40", 48, 0.40, None, place="EU-RO-1"),
        catalog_entry("NVIDIA RTX A5000", "RTX A5000", 24, 0.27, 0.16, "NONE"),
        catalog_entry("NVIDIA GeForce RTX 3070", "RTX 3070", 8, None, 0.13),
        catalog_entry("NVIDIA H100 80GB HBM3", "H100 SXM", 80, 2.69, None, "LOW"),
        catalog_entry("AMD Instinct MI300X OAM", "MI300X", 192, 0.05, None),
    ]


def _has_cuda(entry, least):
    return any(float(each["version"]) >= least for each in entry["cudaVersions"])


class Pod(Job):
    def __init__(self, service, body, cost=0.44):
        super().__init__(service, secrets.token_hex(7), body, "PROVISIONING")
        self.cost, self.key = cost, f"rpa_{secrets.token_hex(16)}"
        self.starts = 0
        # `dataCenterIds` is only a preference, so a test may put the pod elsewhere.
        self.data_center = body.get("dataCenterIds", ["US-KS-2"])[0]
        self._wipe = False
        # Its log, as (time, line).
        self.lines = []

    def run(self):
        for _ in self.ticks():
            if self.fate == "run" and self.state != "EXITED":
                self._run_container()
            elif self.state != "EXITED":
                self.enter(_NEVER_RUNNING[self.fate])

    def restart(self, wipe):
        """As if its command had exited."""
        self._wipe = wipe
        self.container.kill()

    def _run_container(self):
        if self._wipe:
            self.container.stop()
        if self._wipe or not self.container:
            gpus = [Gpu(self.body["gpu"]["id"])] * self.body["gpu"]["count"]
            folder = self.service.folder / f"{self.id}-{self.starts}"
            port = int(self.body["ports"][0].partition("/")[0])
            self.container = ExposedContainer(self.service.image, folder, gpus, port)
            self._lines_seen = 0
        variables = {**self.body["env"], "RUNPOD_POD_ID": self.id, "RUNPOD_API_KEY": self.key}
        self.container.start(self.body["entrypoint"] + self.body["cmd"], variables)
        self.starts += 1
        self.started_at = time.time()
        self.enter("RUNNING")
        for now in self.ticks():
            over = self.state == "EXITED" or not self.container.alive
            fresh = self.container.log.split("\n")[self._lines_seen : -1]
            self._lines_seen += len(fresh)
            self.lines += [(now, line) for line in fresh]
            if over:
                break
        self.container.kill()

    def shown(self):
        running = self.state == "RUNNING" and self.started_at
        return {
            "id": self.id,
            "name": self.body["name"],
            "status": self.state,
            "cost": self.cost,
            "env": self.body.get("env", {}),
            "dataCenterId": self.data_center,
            "createdAt": timestamp(self.created_at),
            "startedAt": self.started_at and timestamp(self.started_at),
            "ssh": {"proxy": {}, "direct": None},
            "runtime": {"uptime": int(time.time() - running), "ports": []} if running else None,
        }

    def log(self, source):
        return self.lines if source == "container" else [(self.created_at, "pulling image")]

    def event_id(self, at, index):
        """The spec's text makes it the bare timestamp, and its example adds a counter."""
        return timestamp(at) + (f"/{index:012d}" if self.service.numbers_log_events else "")

    def events(self, source, first, breaks_after):
        """The stream never ends."""
        lines = self.log(source)
        sent = 0
        while not self.service.closing.is_set():
            for at, line in lines[first + sent :]:
                data = json.dumps({"ts": timestamp(at), "source": source, "line": line})
                event = f"id: {self.event_id(at, first + sent)}\ndata: {data}\n\n"
                yield Cut(event[:-20]) if sent == breaks_after else event
                sent += 1
            self.service.closing.wait(0.1)


class RunpodSimulator(Service):
    page_size = 10
    routes = (
        ("catalog", "GET", "/v2/catalog/gpus"),
        ("create", "POST", "/v2/pods"),
        ("list", "GET", "/v2/pods"),
        ("get", "GET", POD),
        ("delete", "DELETE", POD),
        ("stop", "POST", POD + "/action"),
        ("logs", "GET", POD + "/logs"),
        ("graphql", "POST", "/graphql"),
    )

    def __init__(self, folder, image):
        super().__init__(folder, image)
        self.key = f"rpa_{secrets.token_hex(16)}"
        self.gpus = default_catalog()
        # By GPU id: those with no capacity, whatever the catalogue says, and extra dollars an hour.
        self.sold_out, self.surcharges = set(), {}
        self.pod_key_may = {"get", "delete", "stop", "podTerminate", "podStop"}
        # Given the pod's answer, returns what the proxy answers.
        self.proxy = lambda answer: answer
        # For each of the next log streams: after how many events it breaks.
        self.log_breaks = []
        self.log_replays = self.numbers_log_events = False

    def env(self):
        return {
            "RUNPOD_API_URL": self.url,
            "RUNPOD_PROXY_URL": self.url + "/proxy/{id}-{port}",
            "RUNPOD_API_KEY": self.key,
        }

    def billing(self):
        return [pod.id for pod in self.jobs if pod.ended_at is None and pod.state != "EXITED"]

    def add_foreign(self, count, name="training"):
        for _ in range(count):
            self.others.append(Pod(self, {"name": name}))
            self.others[-1].enter("RUNNING")

    def error(self, status, message):
        body = {"title": "Error", "status": status, "detail": message}
        return Reply(body, status, {"Content-Type": "application/problem+json"})

    def authorize(self, request):
        if request.headers.get("User-Agent", "Python-urllib").startswith("Python-urllib"):
            raise Refusal(Reply("<html>error code: 1010</html>", 403))
        pod = next((pod for pod in self.jobs if pod.key == request.key), None)
        request.from_container = bool(pod)
        self.require(pod or request.key == self.key, "Invalid API key", 401)
        if pod and request.call == "graphql":
            mutation, target = self._mutation(request)
            if mutation not in self.pod_key_may or target != pod.id:
                raise Refusal(Reply({"errors": [{"message": "Unauthorized"}]}))
        elif pod:
            self.require(request.call in self.pod_key_may and pod.id in request.path, "No", 403)

    def find(self, id):
        pod = super().find(id)
        self.require(pod.ended_at is None, "Pod not found", 404)
        return pod

    def forward(self, host, headers, body):
        self.require("Authorization" not in headers, "a key was sent to the public proxy")
        for pod in self.jobs:
            exposed = [f"{pod.id}-{port.removesuffix('/http')}" for port in pod.body["ports"]]
            if host in exposed and pod.ended_at is None:
                answer = pod.container.forward(body) if pod.starts else BAD_GATEWAY
                return self.proxy(answer)
        return NOT_FOUND_PAGE

    def catalog(self, request):
        self.require("include" not in request.query or "product" in request.query, "No product")
        least = float(request.query.get("minCudaVersion", 0))
        none = {"availability": "NONE", "dataCenters": []}
        return Reply({"gpus": [g if _has_cuda(g, least) else {**g, **none} for g in self.gpus]})

    def create(self, request):
        body = {"cloud": "SECURE", "env": {}, "ports": [], **request.fields}
        gpu, cloud = body.get("gpu", {}), body["cloud"].lower()
        unknown = (body.keys() - _FIELDS.split()) | (gpu.keys() - _GPU_FIELDS.split())
        self.require(not unknown and body.get("name") and body.get("image"), "Invalid body", 422)
        entry = next((each for each in self.gpus if each["id"] == gpu.get("id")), None)
        self.require(entry and entry[cloud], "Unknown GPU type")
        free = gpu["id"] not in self.sold_out and gpu["count"] <= entry["maxCount"][cloud]
        free = free and _has_cuda(entry, float(gpu.get("minCudaVersion", 0)))
        self.require(free, "There are no longer any instances available")
        cost = entry["price"][cloud] * gpu["count"] + self.surcharges.get(gpu["id"], 0)
        pod = Pod(self, body, cost)
        shown = pod.shown()
        self.add(pod)
        return Reply(shown, 201)

    def list(self, request):
        pods = sorted((*self.jobs, *self.others), key=lambda pod: pod.created_at)
        after = float(request.query.get("cursor", 0))
        pods = [pod for pod in pods if pod.ended_at is None and pod.created_at > after]
        page, more = pods[: self.page_size], len(pods) > self.page_size
        paging = {"hasNextPage": more, "nextCursor": repr(page[-1].created_at) if more else None}
        return Reply({"pods": [pod.shown() for pod in page], "pagination": paging})

    def get(self, request, id):
        return Reply(self.find(id).shown())

    def delete(self, request, id):
        self.find(id).end("TERMINATED", "itself" if request.from_container else "the account")
        return Reply("", 204)

    def stop(self, request, id):
        self.require(request.body == {"action": "stop"}, "Invalid body", 422)
        self.require(self.find(id).state == "RUNNING", "Not running", 409)
        self.find(id).enter("EXITED")
        return Reply(self.find(id).shown())

    def _mutation(self, request):
        pattern = r'mutation \{ (\w+)\(input: \{podId: "(\w+)"\}\)( \{ id \})? \}'
        name, pod, selection = re.fullmatch(pattern, request.body["query"]).groups()
        # podStop returns a pod, of which GraphQL wants some field named; podTerminate nothing.
        self.require(bool(selection) == (name == "podStop"), "Invalid selection")
        return name, pod

    def graphql(self, request):
        name, pod = self._mutation(request)
        if name == "podStop":
            self.find(pod).enter("EXITED")
            return Reply({"data": {name: {"id": pod}}})
        self.find(pod).end("TERMINATED", "GraphQL")
        return Reply({"data": {name: None}})

    def logs(self, request, id):
        """A cursor is taken as exclusive, which loses most where lines share a timestamp."""
        pod, query = self.find(id), request.query
        source = query.get("source", "container")
        lines = pod.log(source)
        first = max(0, len(lines) - int(query.get("tail", 100)))
        if last := request.headers.get("Last-Event-ID"):
            first = sum(pod.event_id(at, index) <= last for index, (at, _) in enumerate(lines))
        elif "since" in query:
            since = datetime.datetime.fromisoformat(query["since"].replace("Z", "+00:00"))
            first = sum(at <= since.timestamp() for at, _ in lines)
        breaks_after = self.log_breaks.pop(0) if self.log_breaks else None
        return Reply(pod.events(source, 0 if self.log_replays else first, breaks_after))
