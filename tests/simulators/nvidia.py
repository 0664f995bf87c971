"""NVIDIA Cloud Tasks on loopback. A task really runs its `containerArgs`.

It follows NVIDIA/nvcf at fadc0f81: the server in `cloud-tasks`, and the sidecar in `worker-task`.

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
SCOPES = {
    "create": "launch_task",
    "list": "list_tasks",
    "get": "task_details",
    "cancel": "cancel_task",
    "events": "list_events",
    "results": "list_results",
    "delete_model": "registry",
}
_DEFAULTS = {"maxQueuedDuration": "PT72H", "terminationGracePeriodDuration": "PT1H"}
_QUEUE_SLACK_S = 180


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
        self._upload_failed = False

    def seconds(self, field):
        return duration(self.body[field]) if field in self.body else float("inf")

    def enter(self, state):
        self.events.append(f"Changing status from '{self.state}' to '{state}'")
        super().enter(state)

    def run(self):
        for now in self.ticks():
            if now > self.created_at + self.seconds("maxQueuedDuration") + _QUEUE_SLACK_S:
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
            elif not self.started_at:
                if now > self.created_at + self.service.ready_within:
                    self.events.append("No progress file")
                    self.end("ERRORED", "the task container is not ready")
            elif now > self.started_at + self.seconds("maxRuntimeDuration"):
                self.end("EXCEEDED_MAX_RUNTIME_DURATION")
            elif now > self.updated_at + self.service.stale_after:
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
        return folder / "results" / "progress"

    def _read(self, path):
        if not path.exists():
            return
        progress = json.loads(path.read_text())
        stamp = progress["lastUpdatedAt"].replace("Z", "+00:00")
        self.updated_at = datetime.datetime.fromisoformat(stamp).timestamp()
        if not self.started_at:
            # The run timer starts only now.
            self.started_at = time.time()
            self.enter("RUNNING")
        name, percent = progress["name"], progress["percentComplete"]
        if (name, percent) == (self._name, self.percent):
            return
        uploads = self.body.get("resultHandlingStrategy") != "NONE"
        if not (isinstance(percent, int) and max(1, self.percent) <= percent <= 100):
            self.end("ERRORED", f"invalid percentComplete {percent}")
        elif uploads and (name == self._name or not re.fullmatch(r"[\w!.*'()-]{1,190}", name)):
            self.end("ERRORED", f"result name: '{name}' is invalid")
        else:
            if uploads:
                self._upload(
                    path.parent, name, {**progress["metadata"], "percentComplete": percent}
                )
            self._name, self.percent = name, percent
            if percent == 100 and self._upload_failed:
                self.end("ERRORED", "failed to upload results")
            elif percent == 100:
                self.end("COMPLETED")

    def _upload(self, results, name, metadata):
        """Each name is a version of a model, and a row. Under NONE there is neither."""
        version = f"{name}_{uuid.uuid4()}"
        files = [file.read_text() for file in (results / name).glob("*")]
        # A missing folder fails the upload. Whether the registry takes an empty one is unknown.
        self._upload_failed |= not files
        with self._lock:
            if self.ended_at is None:
                self.service.models.setdefault(self.body["resultsLocation"], {})[version] = files
        row = {"taskId": self.id, "name": version, "metadata": metadata}
        row["createdAt"] = timestamp(time.time())
        for _ in range(self.service.copies(name)):
            self.results.append({"resultId": str(uuid.uuid4()), **row})

    def shown(self):
        task = {**self.body, "id": self.id, "ncaId": "nca-1", "status": self.state}
        task["secrets"] = [secret["name"] for secret in self.body.get("secrets", ())]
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
        ("delete_model", "DELETE", r"/v2/org/(\w+)(?:/team/(\w+))?/models/([^/]+)"),
    )

    def __init__(self, folder, image):
        super().__init__(folder, image)
        self.api_key, self.results_key = (f"nvapi-{secrets.token_hex(24)}" for _ in range(2))
        self.scopes = {self.api_key: set(SCOPES.values()), self.results_key: {"registry"}}
        # The registries for which the account has stored a credential.
        self.credentials = {"docker.io", "nvcr.io"}
        # The private registry: by location, each version's files.
        self.models = {}
        self.is_self_hosted = False
        # The published server has this cap switched off, and the hosted one may not.
        self.most_live = float("inf")
        # How often a progress file is read, how old it may be, and how long the first may take.
        self.looks_every, self.stale_after, self.ready_within = 0, 300, 7200
        # How many rows are stored for the progress of this name.
        self.copies = lambda name: 1

    def env(self):
        return {
            "NGC_CLI_API_URL": self.url,
            "NGC_API_KEY": self.api_key,
            "NGC_RESULTS_KEY": self.results_key,
            "NGC_CLI_ORG": "acme",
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
        self.require(request.key in self.scopes, "Authentication failed", 401)
        self.require(SCOPES[request.call] in self.scopes[request.key], "Access Denied", 403)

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
        if body.get("resultHandlingStrategy") != "NONE":
            self._validate_upload(body)
        self._validate_image(body.get("containerImage", ""))

    def _validate_upload(self, body):
        require, location = self.require, body.get("resultsLocation", "")
        require(not self.is_self_hosted, "Result upload is not supported")
        key = {each["name"]: each["value"] for each in body.get("secrets", ())}.get("NGC_API_KEY")
        require(key, "Invalid request: Missing 'NGC_API_KEY' secret key in the payload")
        require(re.fullmatch(r"[^/]+/([^/]+/)?[^/]{1,64}", location), "Invalid 'resultsLocation'")
        # The server creates and deletes a model with the key, and passes on the registry's status.
        require(key in self.scopes, "NGC response with 4xx error 401", 401)
        may_write = "registry" in self.scopes[key] and location.startswith("acme/")
        require(may_write, "NGC response with 4xx error 403", 403)

    def _validate_image(self, image):
        host = re.split("[/:]", image)[0]
        self.require(host in ("docker.io", "nvcr.io"), f"Unsupported registry hostname {host}")
        missing = f"Missing CONTAINER registry credential for hostname '{host}'"
        self.require(host in self.credentials, missing)
        self.require(
            host != "docker.io" or image.count("/") == 2, "Invalid Docker image url format"
        )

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

    def _page(self, request, field, rows, key, wanted=lambda row: True):
        """In the order of their random ids. Rows are filtered only after the page is cut."""
        limit = min(int(request.query.get("limit", 10)), self.page_size)
        after = request.query.get("cursor", "")
        rows = sorted((row for row in rows if row[key] > after), key=lambda row: row[key])
        more = {"cursor": rows[limit - 1][key]} if len(rows) > limit else {}
        return Reply({field: [*filter(wanted, rows[:limit])], "limit": limit, **more})

    def list(self, request):
        tasks = [task.shown() for task in (*self.jobs, *self.others)]
        status = request.query.get("status")
        return self._page(request, "tasks", tasks, "id", lambda t: status in (None, t["status"]))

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

    def delete_model(self, request, *location):
        found = self.models.pop("/".join(filter(None, location)), None)
        self.require(found is not None, "Model not found", 404)
        return Reply({})
