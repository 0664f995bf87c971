"""Offers, and the search call."""

import time

from tests.simulators.vast import query, replies

HOURS_PER_MONTH = 720
DEFAULT_DISK_GB = 8
MAX_ROWS = 512
DAILY_ROWS = 20000
TWIN_ID_OFFSET = 50_000_000
IDS = ("id", "ask_contract_id", "machine_id", "host_id")
SETTINGS = ("type", "order", "limit", "allocated_storage", "disable_bundling")

# Memory in MiB, compute capability x 100, dlperf.
MODELS = {
    "RTX 3060": (12288, 860, 12.0),
    "RTX 3090": (24576, 860, 44.0),
    "RTX 4090": (24564, 890, 97.0),
    "RTX 5060 Ti": (16311, 1200, 24.0),
    "A100 SXM4": (81920, 800, 120.0),
}
DRIVERS = {12.8: "570.86.10", 12.9: "575.57.08", 13.0: "580.65.06"}


def make_offer(id, **fields):
    """An offer on a machine of its own. Fields that are not given follow from those that are."""
    name = fields.get("gpu_name", "RTX 4090")
    memory, capability, dlperf = MODELS.get(name, MODELS["RTX 4090"])
    count = fields.get("num_gpus") or 1
    storage_cost = fields.get("storage_cost", 0.2)
    disk_price = disk_per_hour(storage_cost, DEFAULT_DISK_GB)
    base = fields.get("dph_base") or (fields.get("dph_total") or 0.15 + disk_price) - disk_price
    driver = fields.get("driver_version") or DRIVERS.get(fields.get("cuda_max_good"), DRIVERS[13.0])
    reliability = fields.get("reliability", 0.995)
    duration = fields.get("duration", 30 * 86400.0)
    return {
        "id": id,
        "ask_contract_id": id,
        "machine_id": 10000 + id,
        "host_id": 20000 + id,
        "gpu_name": name,
        "num_gpus": count,
        "gpu_frac": min(1.0, count / 4),
        "gpu_ids": list(range(count)),
        "gpu_ram": memory,
        "gpu_total_ram": (fields.get("gpu_ram") or memory) * count,
        "compute_cap": capability,
        "cuda_max_good": 13.0,
        "driver_version": driver,
        "driver_vers": int("".join(part.zfill(3) for part in driver.split("."))),
        "gpu_arch": "nvidia",
        "cpu_arch": "amd64",
        "cpu_cores_effective": 16.0,
        "cpu_ram": 64000,
        "disk_space": 512.0,
        "disk_bw": 2100.0,
        "inet_down": 850.0,
        "inet_up": 850.0,
        "inet_down_cost": 0.004,
        "inet_up_cost": 0.004,
        "dph_base": base,
        "dph_total": base + disk_price,
        "storage_cost": storage_cost,
        "min_bid": round(base / 2, 4),
        "reliability": reliability,
        "reliability2": reliability,
        "verification": "verified",
        "direct_port_count": 50,
        "duration": duration,
        "end_date": duration and time.time() + duration,
        "dlperf": dlperf * count,
        "dlperf_per_dphtotal": dlperf * count / (base + disk_price),
        "score": dlperf / (base + disk_price),
        "geolocation": "Texas, US",
        "rentable": True,
        "rented": False,
        **fields,
    }


def default_offers():
    prices = {
        "RTX 3060": (0.05, 0.055, 0.06, 0.065, 0.07, 0.075, 0.08),
        "RTX 3090": (0.10, 0.105, 0.11, 0.12, 0.125, 0.13, 0.14),
        "RTX 4090": (0.15, 0.155, 0.16, 0.17, 0.175, 0.18, 0.35),
        "A100 SXM4": (0.65, 0.80, 1.10),
    }
    places = ("Texas, US", ", US", "Quebec, CA", "Sweden, SE")
    listed = [(name, price) for name in prices for price in prices[name]]
    return [
        make_offer(
            101 + index,
            gpu_name=name,
            dph_base=price,
            cuda_max_good=(13.0, 12.8, 13.0, 12.9, 13.0)[index % 5],
            geolocation=places[index % 4],
        )
        for index, (name, price) in enumerate(listed)
    ]


def disk_per_hour(storage_cost, gigabytes):
    return (storage_cost or 0) * gigabytes / HOURS_PER_MONTH


def find_offer(sim, offer_id):
    offers = [*sim.offers, *map(_twin, sim.offers)]
    return next((offer for offer in offers if offer["id"] == offer_id), None)


def is_held(sim, offer):
    """Whether the account already rents any of this offer's GPUs."""
    return any(
        held.offer["machine_id"] == offer["machine_id"]
        and set(held.offer.get("gpu_ids") or [0]) & set(offer.get("gpu_ids") or [0])
        for held in sim.billing()
    )


def search(sim, request):
    if fault := sim.faults.for_call(request, "search_quota"):
        return replies.quota_exhausted(fault.seconds, fault.headers)
    if sim.search_rows >= DAILY_ROWS:
        return replies.quota_exhausted(86400 - int(time.time()) % 86400)

    body = request.fields
    filters = {name: tests for name, tests in body.items() if name not in SETTINGS}
    query.check_filters(filters, {"verified", "external", *make_offer(0)}.union(*sim.offers))
    kind, order = body.get("type", "on-demand"), body.get("order", [])
    limit, disk = body.get("limit", MAX_ROWS), body.get("allocated_storage", DEFAULT_DISK_GB)
    query.require(kind in ("on-demand", "ondemand", "bid", "reserved"), f"unknown type {kind}")
    query.require(isinstance(limit, int) and limit > 0, "limit must be a positive integer")
    query.require(isinstance(disk, int | float), "allocated_storage must be a number")
    pairs = isinstance(order, list) and all(isinstance(p, list) and len(p) == 2 for p in order)
    query.require(pairs, "order must be a list of pairs")

    fault = sim.faults.for_call(request, "loose_search")
    variant = fault and fault.variant
    rows = [_as_listed(sim, offer, kind, disk) for offer in sim.offers]
    if variant != "ignored_filters":
        rows = [row for row in rows if query.matches(_as_filtered(row), filters)]
    rows = query.ordered(rows, order)
    rows = (_loosen(rows, fault) if fault else rows)[: min(limit, MAX_ROWS)]
    sim.search_rows += len(rows)
    return replies.Reply({"offers": rows})


def _as_listed(sim, offer, kind, disk):
    row = {**offer, "rented": offer.get("rented") or is_held(sim, offer)}
    if offer.get("dph_total") is not None:
        # Adjusted rather than recomputed, so that a test may set dph_total alone.
        extra = disk_per_hour(offer.get("storage_cost"), disk - DEFAULT_DISK_GB)
        if kind == "bid" and offer.get("min_bid") and offer.get("dph_base"):
            extra += offer["min_bid"] - offer["dph_base"]
            row["dph_base"] = offer["min_bid"]
        row["dph_total"] += extra
    return row


def _as_filtered(row):
    return {
        "external": False,
        **row,
        "driver_version": row.get("driver_vers"),  # The command line sends it packed.
        "verified": row.get("verification") == "verified",
        "geolocation": (row.get("geolocation") or "").rpartition(", ")[2],
    }


def _twin(offer):
    twin_id = offer["id"] + TWIN_ID_OFFSET
    return {**offer, "id": twin_id, "ask_contract_id": twin_id}


def _loosen(rows, fault):
    if fault.variant == "no_offers":
        return []
    if fault.variant == "capped":
        return rows[: fault.rows]
    if fault.variant == "overlapping":
        return [offer for row in rows for offer in (row, _twin(row))]
    if fault.variant in ("null_fields", "missing_fields"):
        for row in rows[::2]:
            for name in fault.fields or row.keys() - IDS:
                row[name] = None
                if fault.variant == "missing_fields":
                    del row[name]
    return rows
