"""Finds, creates and deletes this tool's endpoints.

An endpoint has no label. It is ours if the account has a template that is named after its id.
The template's start script records the plan, and its description holds the workers' token.
"""

from __future__ import annotations

import dataclasses
import json
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from ...agent.boot.packets import hash_token
from ...errors import KeyRefused, ProviderError, UsageError
from ...packing import strip_source
from ...text import suggestion
from .. import boot
from ..api import Row
from .api import TOKEN_PREFIX, ServerlessApi
from .onworker import main as worker_program
from .plan import Plan

WORKER_PORT = 3000
_VERSION = 1
# Not in the specification, but Vast's command line always sends it.
_AUTOSCALER = {"autoscaler_instance": "prod"}
_RECORD = "# remotegpu endpoint: "
_PROBE = Path(__file__).parents[2] / "agent" / "setup" / "probe.py"


@dataclass(frozen=True)
class Endpoint:
    id: int
    name: str
    key: str = field(repr=False)
    token: str = field(repr=False)
    template_id: int
    # None if another version of this tool made it.
    plan: Plan | None


def checked_name(name: str | None) -> str:
    if not name:
        raise UsageError(
            "Provider vast-serverless needs the name of an endpoint. Make one with "
            "`remotegpu endpoint create NAME`, and set `endpoint` to that name."
        )
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,255}", name):
        raise UsageError(
            f"{name[:80]!r} cannot name an endpoint. Use up to 255 letters, digits, - and _."
        )
    return name


def _template_name(endpoint_id: object) -> str:
    return f"remotegpu-endpoint-{endpoint_id}"


def _plan(template: Row) -> Plan | None:
    try:
        record = json.loads(template["onstart"].partition(_RECORD)[2].partition("\n")[0])
        usable = record.pop("version") == _VERSION and template["desc"].startswith(TOKEN_PREFIX)
        return Plan(**record) if usable else None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _ours(api: ServerlessApi, rows: list[Row]) -> list[Endpoint]:
    templates = api.templates([_template_name(row.get("id")) for row in rows]) if rows else []
    by_owner = {(each.get("name"), each.get("creator_id")): each for each in templates}
    return [
        Endpoint(
            row["id"],
            row["endpoint_name"],
            row.get("api_key") or "",
            template.get("desc") or "",
            template["id"],
            _plan(template),
        )
        for row in rows
        if (template := by_owner.get((_template_name(row.get("id")), row.get("user_id"))))
    ]


def own_endpoints(api: ServerlessApi) -> list[Endpoint]:
    return _ours(api, api.endpoints())


def find_endpoint(api: ServerlessApi, name: str) -> Endpoint | None:
    """Raises if the name belongs to an endpoint that this tool did not make."""
    rows = [row for row in api.endpoints() if row.get("endpoint_name") == name]
    ours = _ours(api, rows)
    if len(ours) < len(rows):
        raise UsageError(
            f"The account has an endpoint {name} that this tool did not make, so it is left alone. "
            "Use another name."
        )
    return ours[0] if ours else None


def usable_endpoint(api: ServerlessApi, name: str) -> Endpoint:
    endpoint = find_endpoint(api, name)
    if not endpoint:
        near = suggestion(name, [each.name for each in own_endpoints(api)])
        raise UsageError(
            f"The account has no endpoint {name}.{near} "
            f"To make it, run `remotegpu endpoint create {name}`."
        )
    if not endpoint.plan:
        raise UsageError(
            f"Endpoint {name} is of another version of this tool, or its template was edited. "
            f"Run `remotegpu endpoint delete {name}`, and create it again."
        )
    return endpoint


def _onstart(api: ServerlessApi, plan: Plan, token: str) -> str:
    config = {
        "api": api.http.base,
        "router": api.router,
        "port": WORKER_PORT,
        "token_hash": hash_token(token),
        "probe": strip_source(_PROBE.read_text("utf-8")),
    }
    script = boot.python_script_without_dollars(
        boot.standalone(worker_program), f"main({boot.literal(config)})", ":"
    )
    record = json.dumps({"version": _VERSION, **dataclasses.asdict(plan)})
    script = f"{script}\n{_RECORD}{record}\n"
    if len(script) >= 16_000:
        raise UsageError("The settings make the template too long for Vast. Use fewer filters.")
    return script


def _image_fields(image: str) -> Row:
    name, colon, tag = image.rpartition(":")
    tagged = colon and "/" not in tag
    return {"image": name, "tag": tag} if tagged else {"image": image, "tag": "latest"}


def _add_endpoint(api: ServerlessApi, name: str, plan: Plan) -> int:
    # Vast's defaults keep five stopped workers, and may keep one running.
    floors = dict.fromkeys(("min_load", "min_cold_load", "cold_workers", "cold_mult"), 0)
    fields = {
        "client_id": "me",
        "endpoint_name": name,
        **floors,
        "max_workers": plan.max_workers,
        "target_util": 1.0,
        "inactivity_timeout": plan.idle_s,
        **_AUTOSCALER,
    }
    try:
        return int(api.add("endptjobs", fields)["result"])
    except KeyRefused:
        raise
    except ProviderError as error:
        # An endpoint of that name is not adopted, since someone else may have just made it.
        raise ProviderError(
            f"{error}. If Vast's console shows an endpoint {name} now, it has no workers and "
            "bills nothing; delete it there. Then try again"
        ) from None


def create_endpoint(api: ServerlessApi, name: str, plan: Plan, search: str) -> None:
    """On any failure, it deletes the endpoint again, so that nothing can bill."""
    token = TOKEN_PREFIX + secrets.token_hex(32)
    onstart = _onstart(api, plan, token)
    number = _add_endpoint(api, name, plan)
    template = {
        "name": _template_name(number),
        "desc": token,
        **_image_fields(plan.image),
        "env": f"-p {WORKER_PORT}:{WORKER_PORT}",
        "onstart": onstart,
        "runtype": "ssh",
        "use_ssh": True,
        "recommended_disk_space": plan.least["disk"],
        "private": True,
    }
    try:
        group = {
            "client_id": "me",
            "endpoint_id": number,
            "template_hash": api.add("template", template)["template"]["hash_id"],
            "search_params": search,
            "gpu_ram": plan.least["vram"],
            **_AUTOSCALER,
        }
        api.add("workergroups", group)
    except BaseException as error:
        try:
            made = _ours(api, [row for row in api.endpoints() if row.get("id") == number])
            api.delete_endpoint(number)
            for endpoint in made:
                api.delete_template(endpoint.template_id)
        except ProviderError:
            raise ProviderError(
                f"{error or 'interrupted'}, and the half-made endpoint is still there. "
                f"Run `remotegpu endpoint delete {name}`, or delete it in Vast's console"
            ) from None
        raise


def refuse_if_shared(api: ServerlessApi, endpoint: Endpoint) -> None:
    groups = [group for group in api.workergroups() if group.get("endpoint_id") == endpoint.id]
    if len(groups) > 1 or any(
        group.get("template_id") not in (None, endpoint.template_id) for group in groups
    ):
        raise UsageError(
            f"Endpoint {endpoint.name} has a workergroup that this tool did not make, which would "
            "be deleted with it. Remove that in Vast's console first."
        )
