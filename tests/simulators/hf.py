"""Hugging Face Jobs on loopback. A job really runs its `command`, behind a proxy.

A job's `fate` is one of: run, wait (for capacity), bad_image.
"""

import json
import re
import secrets
import shutil
import time
from urllib.parse import parse_qsl, urlencode

from pytest_remotegpu.links.decoding import FrameDecoder
from tests.simulators.exposed import BAD_GATEWAY, ExposedContainer
from tests.simulators.image import Gpu
from tests.simulators.service import Cut, Job, Service, timestamp
from tests.simulators.vast.replies import Reply

JOBS = "/api/jobs/([^/]+)"
_CAPABILITIES = {"T4": "7.5", "L4": "8.9", "A10G": "8.6", "A100": "8.0", "H200": "9.0"}
_KEEP_ALIVE_S = 30


def flavor(name, price, model=None, memory=0, count=1, cores=4, ram=15, disk=50):
    accelerator = {"type": "gpu", "model": model, "quantity": str(count), "manufacturer": "Nvidia"}
    micro = round(price / 60 * 1e6)
    return {
        "name": name,
        "prettyName": name,
        "cpu": f"{cores} vCPU",
        "ram": f"{ram} GB",
        "ephemeralStorage": f"{disk} GB",
        "accelerator": model and {**accelerator, "vram": f"{memory * count} GB"},
        "unitCostMicroUSD": micro,
        "unitCostUSD": micro / 1e6,
        "unitLabel": "minute",
    }


def default_hardware():
    return [
        flavor("cpu-basic", 0.01),
        flavor("a10g-small", 1.00, "A10G", 24, disk=110),
        flavor("t4-medium", 0.60, "T4", 16, cores=8, ram=30, disk=100),
        flavor("t4-small", 0.40, "T4", 16),
        flavor("l4x1", 0.80, "L4", 24, cores=8, ram=30, disk=400),
        flavor("l4x4", 3.80, "L4", 24, 4, cores=48, ram=186, disk=3200),
        flavor("a10g-largex2", 3.00, "A10G", 24, 2, cores=24, ram=92, disk=1000),
        flavor("a100-large", 2.50, "A100", 80, cores=12, ram=142, disk=1000),
        flavor("h200", 5.00, "H200", 141, cores=23, ram=256, disk=3000),
    ]


class HfJob(Job):
    def __init__(self, service, body):
        body = {"flavor": "cpu-basic", "timeoutSeconds": 1800, "labels": {}, **body}
        super().__init__(service, secrets.token_hex(12), body, "SCHEDULING")
        # Each line of its log, with the time when it was first seen.
        self.lines = [(self.created_at, "===== Job started at 2026-01-02 15:04:05 =====")]

    def run(self):
        patience = self.body.get("schedulingTimeoutSeconds", 86_400)
        for now in self.ticks():
            if self.fate == "bad_image":
                self.end("ERROR", "Failed to pull image: manifest unknown")
            elif self.fate == "run":
                self._run()
            elif now > self.created_at + patience:
                self.end("ERROR", "Scheduling timeout")

    def _run(self):
        card = self.service.find_flavor(self.body["flavor"])["accelerator"]
        count = int(card["quantity"]) if card else 0
        gpus = [
            Gpu(f"NVIDIA {card['model']}", compute_cap=_CAPABILITIES[card["model"]])
            for _ in range(count)
        ]
        (port,) = self.body.get("expose", {}).get("ports") or [0]
        container = ExposedContainer(self.service.image, self.service.folder / self.id, gpus, port)
        self.container = container
        name, *arguments = self.body["command"] + self.body.get("arguments", [])
        argv = [shutil.which(name, path=container.container.env["PATH"]), *arguments]
        variables = {**self.body.get("environment", {}), **self.body.get("secrets", {})}
        container.start(argv, {**variables, "JOB_ID": self.id})
        self.started_at = time.time()
        self.enter("RUNNING")
        for now in self.ticks():
            alive = container.alive
            self._note_lines()
            if not alive:
                self.end("COMPLETED")
            elif now > self.started_at + self.body["timeoutSeconds"]:
                self.end("ERROR", "Job timeout")

    def _note_lines(self):
        fresh = self.container.log.split("\n")[len(self.lines) - 1 : -1]
        self.lines += [(time.time(), line) for line in fresh]

    def journal(self):
        return (self.container.home / "remotegpu/journal").read_bytes()

    def has_logged_its_journal(self):
        logged = FrameDecoder().feed("\n".join(line for _, line in self.lines))
        return len(list(logged)) >= self.journal().count(b"\n")

    def shown(self):
        exposed = self.state == "RUNNING" and self.service.gives_urls and "expose" in self.body
        urls = [self.service.proxy_url or f"{self.service.url}/proxy/{self.id}"]
        status = {"stage": self.state, "message": self.message or None}
        return {
            **{name: value for name, value in self.body.items() if name != "secrets"},
            "id": self.id,
            "owner": {"id": "u1", "name": "alice", "type": "user"},
            "createdAt": timestamp(self.created_at),
            "startedAt": self.started_at and timestamp(self.started_at),
            "finishedAt": self.ended_at and timestamp(self.ended_at),
            "status": {**status, **({"exposeUrls": urls} if exposed else {})},
        }

    def events(self, first):
        """A live job's stream stays open, and so does that of a job that never started."""
        quiet_since = time.time()
        while not self.service.closing.is_set():
            over = self.ended_at and self.started_at
            for at, line in self.lines[first:]:
                first += 1
                yield f"data: {json.dumps({'data': line, 'timestamp': timestamp(at)})}\n\n"
            if over:
                return
            if time.time() > quiet_since + _KEEP_ALIVE_S:
                quiet_since = time.time()
                yield ": keep-alive\n\n"
            self.service.closing.wait(0.05)


class HfSimulator(Service):
    page_size = 20
    routes = (
        ("hardware", "GET", "/api/jobs/hardware"),
        ("create", "POST", JOBS),
        ("list", "GET", JOBS),
        ("get", "GET", JOBS + "/([^/]+)"),
        ("cancel", "POST", JOBS + "/([^/]+)/cancel"),
        ("logs", "GET", JOBS + "/([^/]+)/logs"),
    )

    def __init__(self, folder, image):
        super().__init__(folder, image)
        self.token, self.read_token = (f"hf_{secrets.token_hex(17)}" for _ in range(2))
        self.flavors = default_hardware()
        self.gives_urls, self.proxy_url = True, None
        # While it is set, the proxy answers with this status.
        self.proxy_status = None
        # The token of each request to the proxy.
        self.proxied = []
        # What happens to the next log streams, halfway through: "cut" or "closed".
        self.log_faults = []
        self.shows_live_logs = True

    def env(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": self.token}

    def add_foreign(self, count):
        for _ in range(count):
            job = HfJob(self, {"dockerImage": "python:3.12", "labels": {"name": "training"}})
            job.enter("RUNNING")
            self.others.append(job)

    def find_flavor(self, name):
        return next((each for each in self.flavors if each["name"] == name), None)

    def error(self, status, message):
        return Reply({"error": message}, status, {"X-Error-Message": message})

    def authorize(self, request):
        if request.call != "hardware":
            known = request.key in (self.token, self.read_token)
            self.require(known, "Invalid credentials in Authorization header", 401)
            self.require(request.key == self.token, "Missing permission: job.write", 403)
            namespace = request.path.split("/")[3]
            self.require(namespace in ("me", "alice", "acme"), "Namespace not found", 404)

    def forward(self, id, headers, body):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        self.proxied.append(token)
        job = self.find(id)
        if not job.body["expose"]["portsPublic"] and token not in (self.token, self.read_token):
            return 401, b""
        if job.state != "RUNNING":
            return BAD_GATEWAY
        # Whether the real proxy passes the token on is unknown, so this one does.
        passed_on = {"Authorization": headers["Authorization"]} if token else {}
        answer = None if self.proxy_status else job.container.forward(body, passed_on)
        # A failure that begins while a request waits takes its reply too.
        return (self.proxy_status, b"") if self.proxy_status else answer or BAD_GATEWAY

    def hardware(self, request):
        return Reply(self.flavors)

    def create(self, request, namespace):
        job = HfJob(self, request.fields)
        body = job.body
        self.require(self.find_flavor(body["flavor"]), f"Invalid flavor {body['flavor']}")
        words = [word for pair in body["labels"].items() for word in pair]
        self.require(all(re.fullmatch(r"[\w-]{1,100}", w, re.A) for w in words), "Invalid label")
        self.require(5 <= body.get("schedulingTimeoutSeconds", 5) <= 86_400, "Invalid timeout")
        image, ports = body.get("dockerImage"), body.get("expose", {})
        self.require(bool(image) != ("spaceId" in body), "Give dockerImage or spaceId")
        self.require(body.get("command"), "No command")
        self.require({*ports.get("portsPublic", ())} <= {*ports.get("ports", ())}, "Invalid ports")
        shown = job.shown()
        self.add(job)
        return Reply(shown)

    def list(self, request, namespace):
        query = [pair for pair in parse_qsl(request.query_string) if pair[0] != "after"]
        stages = [value for name, value in query if name == "stage"]
        labels = {tuple(value.split("=", 1)) for name, value in query if name == "label"}
        jobs = [
            job
            for job in sorted((*self.jobs, *self.others), key=lambda job: job.created_at)
            if job.created_at > float(request.query.get("after", 0))
            and (not stages or job.state in stages)
            and labels <= job.body["labels"].items()
        ]
        page, headers = jobs[: self.page_size], {}
        if len(jobs) > len(page):
            following = urlencode([*query, ("after", repr(page[-1].created_at))])
            headers["Link"] = f'<{self.url}{request.path}?{following}>; rel="next"'
        return Reply([job.shown() for job in page], 200, headers)

    def get(self, request, namespace, id):
        return Reply(self.find(id).shown())

    def cancel(self, request, namespace, id):
        # The real answer for a job that has ended is unknown.
        self.require(self.find(id).end("CANCELED"), "The job has finished", 409)
        return Reply({})

    def logs(self, request, namespace, id):
        job = self.find(id)
        self.require(self.shows_live_logs or job.ended_at, "Try later", 503)
        count = len(job.lines)
        events = job.events(max(0, count - int(request.query.get("tail", count))))
        if not self.log_faults:
            return Reply(events)
        sent = [next(events) for _ in range(count // 2)]
        if self.log_faults.pop(0) == "cut":
            sent.append(Cut(next(events)[:30]))
        return Reply(iter(sent))
