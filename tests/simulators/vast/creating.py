"""The create call."""

from tests.simulators.vast import market, replies
from tests.simulators.vast.replies import Refusal, Reply, error

MAX_IMAGE, MAX_LABEL, MAX_ARGS, MAX_ENV = 1024, 256, 16384, 32768
DOCUMENTED_MAX_ARGS, DOCUMENTED_MAX_VALUE = 4096, 256
RUNTYPES = {"args", "ssh", "ssh_proxy", "ssh_direc", "ssh_direct"}


def create(sim, request):
    # One at a time, or two calls could both get the same GPUs.
    with sim.renting:
        offer = _available_offer(sim, request)
        rented_anyway = sim.faults.for_call(request, "create_false")
        instance = sim.rent(offer, request.body, stopped=bool(rented_anyway))

    if rented_anyway:
        named = {"new_contract": instance.id} if rented_anyway.variant == "with_id" else {}
        return Reply({"success": False, **named})
    if lost := sim.faults.for_call(request, "create_lost"):
        if lost.variant == "reset":
            return replies.reset()
        if lost.variant == "garbage":
            return Reply('{"success": tr', headers={"Content-Type": "application/json"})
        if lost.variant != "hang":
            return replies.gateway_page(lost.variant)
        lost.hold()
    return replies.success(new_contract=instance.id, instance_api_key=instance.api_key)


def _available_offer(sim, request):
    offer_id = request.target_id
    refused = sim.faults.for_call(request, "create_refused")
    if refused and refused.variant == "host_account":
        message = f"error 403/3586: Offer {offer_id} is not your own..."
        raise Refusal(error(403, "invalid_args", message))
    variant = refused and refused.variant
    _check(request.fields, DOCUMENTED_MAX_ARGS if variant == "short_args" else MAX_ARGS)
    longest = max(map(len, request.fields.get("env", {}).values()), default=0)
    _require(variant != "short_env" or longest <= DOCUMENTED_MAX_VALUE, "invalid env arguments")

    if broke := sim.faults.for_call(request, "no_credit"):
        raise Refusal(replies.no_credit(broke.variant))
    if sim.credit_left() <= 0:
        raise Refusal(replies.no_credit())

    if offer_id not in sim.taken and (taken := sim.faults.for_call(request, "offer_taken")):
        sim.taken[offer_id] = taken.variant
    offer = market.find_offer(sim, offer_id)
    if offer_id in sim.taken or not offer or offer.get("rentable") is False:
        raise Refusal(replies.offer_taken(sim.taken.get(offer_id, "404"), offer_id))
    if market.is_held(sim, offer):
        raise Refusal(replies.offer_taken("gpu_conflict", offer_id))
    return offer


def _check(body, max_args):
    image, label, onstart = (body.get(name, "") for name in ("image", "label", "onstart"))
    args, env, runtype = body.get("args", []), body.get("env", {}), body.get("runtype", "ssh")
    disk, price = body.get("disk", market.DEFAULT_DISK_GB), body.get("price", 1)

    # Vast's answers to malformed fields are not known, so these texts are our own.
    _require(image and _are_strings([image, label, onstart, runtype]), "bad image or text field")
    _require(isinstance(args, list) and _are_strings(args), "args must be a list of strings")
    _require(isinstance(env, dict) and _are_strings(env.values()), "env must map to strings")
    _require(isinstance(disk, int | float) and disk >= 8, "disk must be at least 8")
    _require(set(runtype.split()) <= RUNTYPES or runtype.startswith("jupyter"), "unknown runtype")

    _require(
        len(image) <= MAX_IMAGE
        and len(label) <= MAX_LABEL
        and len("".join([onstart, *args]).encode()) <= max_args,
        f"error 400/3471: Invalid args: len(image) > {MAX_IMAGE}, or len(args) > {max_args},"
        f" or len(label) > {MAX_LABEL}",
    )
    _require(
        sum(len(f"{name}={value}".encode()) for name, value in env.items()) <= MAX_ENV,
        "invalid env arguments, total length > 32KB",
    )
    if not (isinstance(price, int | float) and 0.001 <= price <= 128):
        raise Refusal(error(400, "invalid_price", "price must be between 0.001 and 128"))


def _are_strings(values):
    return all(isinstance(value, str) and "\0" not in value for value in values)


def _require(condition, message):
    if not condition:
        raise Refusal(error(400, "invalid_args", message))
