"""The calls that change an instance: destroy, stop, start, label, and attach an SSH key."""

from tests.simulators.vast import query, replies
from tests.simulators.vast.replies import Reply

MAX_BULK = 64


def destroy_one(sim, request):
    rental = sim.find(request.target_id)
    return _destroy(sim, request, [rental]) if rental else replies.no_such_instance()


def destroy_bulk(sim, request):
    ids = request.fields.get("instance_ids")
    query.require(isinstance(ids, list) and len(ids) <= MAX_BULK, "instance_ids: at most 64 ids")
    return _destroy(sim, request, [rental for rental in map(sim.find, ids) if rental])


def _destroy(sim, request, rentals):
    fault = sim.faults.for_call(request, "destroy_fails")
    variant = fault and fault.variant
    if variant in ("500", "502", "503", "504"):
        return replies.gateway_page(variant)
    if variant == "429":
        return replies.throttled("spec", 0, headers=False)
    if variant == "404_alive":
        return replies.no_such_instance()
    if variant == "partial_bulk":
        rentals = rentals[: len(rentals) // 2]

    def destroy():
        for rental in rentals:
            rental.destroy(by="self" if request.from_container else "account")

    reply = replies.no_such_instance("not_found") if variant == "404" else replies.success()
    if variant == "still_listed":
        sim.in_background(lambda: sim.closing.wait(fault.seconds) or destroy())
    elif request.from_container:
        reply.afterwards = destroy  # Or the caller would be dead before its answer is sent.
    else:
        destroy()
    return reply


def update(sim, request):
    if not (rental := sim.find(request.target_id)):
        return replies.no_such_instance()
    state, label = request.fields.get("state"), request.fields.get("label")
    query.require(state in (None, "running", "stopped"), f"unknown state {state}")
    query.require(label is None or (isinstance(label, str) and len(label) <= 256), "bad label")
    if label is not None:
        rental.label = label
    if state == "stopped":
        rental.stop()
    elif state == "running":
        if sim.credit_left() <= 0:
            return replies.no_credit()
        if sim.faults.for_call(request, "odd_answer"):
            rental.intended_status = "running"
            return replies.error(200, "resources_unavailable", "No GPU is free; start queued.")
        rental.start()
    return replies.success()


def attach(sim, request):
    if not (rental := sim.find(request.target_id)):
        return replies.no_such_instance()
    key = request.fields.get("ssh_key")
    query.require(isinstance(key, str) and len(key.split()) >= 2, "ssh_key must be a public key")
    if key.strip() in rental.ssh_keys:
        return Reply({"success": False, "msg": "SSH key already associated with instance."})
    rental.attach_key(key.strip())
    return replies.success(msg="SSH key added to instance.")
