"""NVIDIA Cloud Tasks on loopback. A task really runs its `containerArgs`.

A task's `fate` is one of: run, wait (in the queue), bad_image, exit_at_once, never_reports.
"""

import datetime
import json
import re
import secrets
import shlex
import shutil
import time
import uuid

from tests.simulators.image import Gpu
from tests.simulators.processes import ProcessTree
from tests.simulators.service import Job, Service, timestamp
from tests.simulators.vast.replies import Reply

ROOT = r"(?:/v1|/v2/orgs/acme)/nvct/tasks"
INSTANCE_TYPES = {"GPU.H100_1x": ("H100", 1), "GPU.H100_2x": ("H100", 2), "GPU.L40_1x": ("L40", 1)}
CARDS = {
    "H100": Gpu("NVIDIA H100 80GB HBM3", 81559, compute_cap="9.0"),
    "L40": Gpu("NVIDIA L40", 46068),
}
_DEFAULTS = {"maxQueuedDuration": "PT72H", "terminationGracePeriodDuration": "PT1H"}


def duration(text):
    found = re.fullmatch(r"PT(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)S)?", text)
    return sum(int(n or 0) * unit for n, unit in zip(found.groups(), (3600, 60, 1), strict=True))


def expanded(text, variables):
    """As Kubernetes treats a container's arguments and variables."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


class Task(Job):
    def __init__(self, service, body):
        super().__init__(service, str(uuid.uuid4()), {**_DEFAULTS, **body}, "QUEUED")
        self.results, self.events = [], []
        self.percent, self._name, self.updated_at = 0, None, None

    def seconds(self, field):
        return duration(self.body[field]) if field in self.body else float("inf")

    def enter(self, state):
        self.events.append(f"Changing status from '{self.state}' to '{state}'")
        super().enter(state)

    def run(self):
        for now in self.ticks():
            if now > self.created_at + self.seconds("maxQueuedDuration"):
                self.end("EXCEEDED_MAX_QUEUED_DURATION")
            if self.fate != "wait":
                break
        if self.ended_at or self.fate == "wait":
            return
        self.enter("LAUNCHED")
        if self.fate == "bad_image":
            self.events.append("Back-off pulling image")
            self.end("ERRORED", "ErrImagePull: manifest unknown")
            return
        progress = self._start()
        look_at = 0
        for now in self.ticks():
            alive = self.container.alive
            if now >= look_at or not alive:
                look_at = now + self.service.looks_every
                self._read(progress)
            if not alive:
                self.events.append("The task container has exited")
                self.end("ERRORED", "exited before it was complete")
            elif now > self.started_at + self.seconds("maxRuntimeDuration"):
                self.end("EXCEEDED_MAX_RUNTIME_DURATION")
            elif now > (self.updated_at or self.started_at) + self.service.stale_after:
                self.events.append("Missed its heartbeat")
                self.end("ERRORED", "lastUpdatedAt is stale")

    def _start(self):
        folder = self.service.folder / self.id
        gpu, count = INSTANCE_TYPES[self.body["gpuSpecification"]["instanceType"]]
        files = self.service.image.container(folder, [CARDS[gpu]] * count)
        self.home = files.home
        (folder / "results").mkdir()
        variables = {
            **files.env,
            "NVCT_TASK_ID": self.id,
            "NVCT_RESULTS_DIR": str(folder / "results"),
            "NVCT_PROGRESS_FILE_PATH": str(folder / "results" / "progress"),
        }
        for entry in self.body.get("containerEnvironment", ()):
            variables[entry["key"]] = expanded(entry["value"], variables)
        instead = {"exit_at_once": "true", "never_reports": "sleep 600"}
        command = instead.get(self.fate, self.body["containerArgs"])
        name, *arguments = (expanded(word, variables) for word in shlex.split(command))
        with (folder / "log").open("wb") as log:
            argv = [shutil.which(name, path=variables["PATH"]), *arguments]
            self.container = ProcessTree(argv, variables, files.home, log)
        self.started_at = time.time()
        self.enter("RUNNING")
        return folder / "results" / "progress"

    def _read(self, path):
        if not path.exists():
            return
        progress = json.loads(path.read_text())
        stamp = progress["lastUpdatedAt"].replace("Z", "+00:00")
        self.updated_at = datetime.datetime.fromisoformat(stamp).timestamp()
        name, percent = progress["name"], progress["percentComplete"]
        if not (isinstance(percent, int) and max(1, self.percent) <= percent <= 100):
            self.end("ERRORED", f"invalid percentComplete {percent}")
        elif (name, percent) != (self._name, self.percent):
            self._name, self.percent = name, percent
            row = {"taskId": self.id, "name": name, "metadata": progress["metadata"]}
            row["createdAt"] = timestamp(time.time())
            for _ in range(self.service.copies(name)):
                self.results.append({"resultId": str(uuid.uuid4()), **row})
            if percent == 100:
                self.end("COMPLETED")

    def shown(self):
        task = {**self.body, "id": self.id, "ncaId": "nca-1", "status": self.state}
        task.update(percentComplete=self.percent, createdAt=timestamp(self.created_at))
        if self.state == "ERRORED":
            task["healthInfo"] = {**self.body["gpuSpecification"], "error": self.message}
        return task


class NvidiaSimulator(Service):
    page_size = 100
    routes = (
        ("create", "POST", ROOT),
        ("list", "GET", ROOT),
        ("get", "GET", ROOT + "/([^/]+)"),
        ("cancel", "POST", ROOT + "/([^/]+)/cancel"),
        ("events", "GET", ROOT + "/([^/]+)/events"),
        ("results", "GET", ROOT + "/([^/]+)/results"),
    )

    def __init__(self, folder, image):
        super().__init__(folder, image)
        self.api_key = "nvapi-" + secrets.token_hex(24)
        self.most_live = 1000
        # How often a progress file is read, and how old it may be.
        self.looks_every, self.stale_after = 0, 300
        # How many rows are stored for the progress of this name.
        self.copies = lambda name: 1

    def env(self):
        return {
            "NGC_CLI_API_URL": self.url,
            "NGC_API_KEY": self.api_key,
            "REMOTE_GPU_INSTANCE_TYPE": "GPU.H100_1x",
        }

    def add_foreign(self, count):
        for _ in range(count):
            task = Task(self, {"name": "training", "gpuSpecification": {"gpu": "H100"}})
            task.enter("RUNNING")
            self.others.append(task)

    def error(self, status, message):
        return Reply({"type": "about:blank", "status": status, "detail": message}, status)

    def authorize(self, request):
        self.require(request.key == self.api_key, "Authentication failed", 401)

    def _validate(self, body):
        require, specification = self.require, body.get("gpuSpecification", {})
        require(re.fullmatch(r"[A-Za-z0-9][\w-]{0,127}", body.get("name", ""), re.A), "Bad name")
        tags = body.get("tags", [])
        require(len(tags) <= 64, "Too many tags")
        require(all(re.fullmatch(r"[\w:=-]{1,128}", tag, re.A) for tag in tags), "Bad tag")
        for entry in body.get("containerEnvironment", ()):
            require(re.fullmatch(r"[A-Za-z0-9]\w*", entry["key"]), "Bad environment key")
            require(entry["value"].strip(), "An environment value is blank")
        gpu, _ = INSTANCE_TYPES.get(specification.get("instanceType"), (None, 0))
        require(gpu and gpu == specification.get("gpu"), "Invalid GPU or instance type")
        require(body.get("containerImage"), "No image")
        require(body.get("resultHandlingStrategy") == "NONE", "UPLOAD needs resultsLocation")

    def create(self, request):
        self._validate(request.fields)
        task = Task(self, request.fields)
        runtime = task.seconds("maxRuntimeDuration")
        self.require(runtime and all(map(task.seconds, _DEFAULTS)), "A duration is zero")
        grace = task.seconds("terminationGracePeriodDuration")
        self.require(grace <= runtime, "The grace period exceeds maxRuntimeDuration")
        if task.body["gpuSpecification"].get("backend") == "GFN":
            self.require(runtime <= 8 * 3600, "maxRuntimeDuration cannot exceed PT8H on GFN")
        self.require(
            len(self.billing()) + len(self.foreign()) < self.most_live,
            f"Reached or exceeded the limit for max number of in-flight Tasks '{self.most_live}'",
        )
        shown = task.shown()
        self.add(task)
        return Reply({"task": shown})

    def _page(self, request, field, rows, key):
        """In the order of their random ids, as the service's database keeps them."""
        limit = min(int(request.query.get("limit", 10)), self.page_size)
        after = request.query.get("cursor", "")
        rows = sorted((row for row in rows if row[key] > after), key=lambda row: row[key])
        more = {"cursor": rows[limit - 1][key]} if len(rows) > limit else {}
        return Reply({field: rows[:limit], "limit": limit, **more})

    def list(self, request):
        tasks = [task.shown() for task in (*self.jobs, *self.others)]
        chosen = [t for t in tasks if request.query.get("status") in (None, t["status"])]
        return self._page(request, "tasks", chosen, "id")

    def get(self, request, id):
        return Reply({"task": self.find(id).shown()})

    def cancel(self, request, id):
        task = self.find(id)
        self.require(task.end("CANCELED"), f"Cannot cancel a Task that is {task.state}")
        return Reply({"task": task.shown()})

    def events(self, request, id):
        task = self.find(id)
        rows = [
            {"eventId": str(uuid.uuid5(uuid.UUID(id), str(index))), "taskId": id, "message": text}
            | {"createdAt": timestamp(task.created_at + index)}
            for index, text in enumerate(task.events)
        ]
        return self._page(request, "events", rows, "eventId")

    def results(self, request, id):
        return self._page(request, "results", list(self.find(id).results), "resultId")
