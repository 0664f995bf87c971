"""The calls that only read: list, show, the account and its charges."""

import base64
import json
from collections import Counter

from tests.simulators.vast import query, replies
from tests.simulators.vast.replies import Refusal, Reply

PAGE_SIZE = 25
STORED_COLUMNS = ("id", "label", "actual_status")


def list_instances(sim, request):
    if fault := sim.faults.for_call(request, "list_error"):
        deprecated = fault.variant == "deprecated"
        return replies.retired_list(200) if deprecated else Reply({"success": False})

    filters = request.parameter("select_filters", {})
    query.check_filters(filters, STORED_COLUMNS)
    limit, columns = request.parameter("limit", PAGE_SIZE), request.parameter("select_cols", [])
    query.require(limit > 0, "limit must be positive")
    order = request.parameter("order_by", [])
    query.require(all(isinstance(key, dict) for key in order), "order_by must hold objects")
    order = [(key.get("col"), key.get("dir", "asc")) for key in order] + [("id", "asc")]
    query.require(all(column in STORED_COLUMNS for column, _ in order), "cannot order by that")

    rows = [rental.listed_row() for rental in sim.rentals() if rental.appears_in_list()]
    rows = rows if sim.other_keys.get(request.key, 1) == 1 else []
    rows = query.ordered([row for row in rows if query.matches(row, filters)], order)
    remaining = _after_token(rows, request.query.get("after_token"), order)
    page = remaining[: min(limit, PAGE_SIZE)]
    next_token = _token(page[-1]) if len(page) < len(remaining) else None
    if columns and columns != ["*"]:
        page = [{name: row[name] for name in columns if name in row} for row in page]
    if sim.faults.for_call(request, "odd_answer"):
        page = [{k: f" {v}\n" if isinstance(v, str) else v for k, v in r.items()} for r in page]
    return replies.success(
        instances_found=len(page),
        total_instances=len(rows),
        label_counts=Counter(row["label"] or "" for row in rows),
        next_token=next_token,
        instances=page,
    )


def _token(row):
    position = [row[column] for column in STORED_COLUMNS]
    return base64.urlsafe_b64encode(json.dumps(position).encode()).decode()


def _after_token(rows, token, order):
    """A token is a place in the order, so it holds even if its own row has been destroyed."""
    if token is None:
        return rows
    try:
        last = dict(zip(STORED_COLUMNS, json.loads(base64.urlsafe_b64decode(token)), strict=True))
        merged = query.ordered([*(row for row in rows if row["id"] != last["id"]), last], order)
    except (ValueError, TypeError):
        raise Refusal(replies.error(400, "invalid_token", "Invalid pagination token.")) from None
    return merged[merged.index(last) + 1 :]


def old_list(sim, request):
    return replies.retired_list(200 if sim.faults.for_call(request, "odd_answer") else 410)


def show(sim, request):
    if not (rental := sim.find(request.target_id)):
        return Reply({"instances": None})
    row, fault = rental.row(), sim.faults.for_call(request, "odd_answer")
    if fault and fault.variant == "show_without_ports":
        row.pop("ports", None)
    return Reply({"instances": [row] if fault and fault.variant == "show_as_list" else row})


def user(sim, request):
    credit = max(0.0, sim.credit_left())
    balance_only = sim.faults.for_call(request, "odd_answer")
    money = {"balance": credit} if balance_only else {"credit": credit, "balance": 0}
    number = sim.other_keys.get(request.key, 1)
    return Reply({"id": number, "email": "renter@example.com", "api_key": sim.api_key, **money})


def secrets(sim, request):
    return replies.success(secrets=sim.account_variables)


def charges(sim, request):
    filters = request.parameter("select_filters", {})
    query.check_filters(filters, ("day",))
    results = [
        {
            "source": f"instance-{instance.id}",
            "amount": round(instance.ledger.total(), 3),
            "items": [
                {"type": kind, "amount": round(amount, 3)}
                for kind, amount in instance.ledger.items().items()
            ],
        }
        for instance in sim.instances
        if any(query.matches({"day": day}, filters) for day in _times_billed(instance))
    ]
    return Reply({"results": results, "next_token": None})


def _times_billed(instance):
    """A range of whole days and a range around the rental itself both find its charges."""
    created = instance.created_at
    return created - created % 86400, int(created), created, instance.destroyed_at
