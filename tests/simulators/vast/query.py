"""The filter and order language that search and the instance list share."""

import operator

from tests.simulators.vast.replies import Refusal, invalid_request


def _ordering(compare):
    return lambda value, bound: value is not None and compare(value, bound)


OPERATORS = {
    "eq": operator.eq,
    "neq": operator.ne,
    "gt": _ordering(operator.gt),
    "gte": _ordering(operator.ge),
    "lt": _ordering(operator.lt),
    "lte": _ordering(operator.le),
    "in": lambda value, choices: value in choices,
    "notin": lambda value, choices: value not in choices,
}


def require(condition, message):
    if not condition:
        raise Refusal(invalid_request(message))


def check_filters(filters, columns):
    require(isinstance(filters, dict), "filters must be an object")
    for column, tests in filters.items():
        require(column in columns, f"cannot filter on {column}")
        require(isinstance(tests, dict), f"the filter on {column} must be an object")
        for name, operand in tests.items():
            require(name in OPERATORS, f"unknown operator {name}")
            takes_list = name in ("in", "notin")
            require(takes_list == isinstance(operand, list), f"bad operand for {column} {name}")


def matches(row, filters):
    try:
        return all(
            OPERATORS[name](row.get(column), _typed_like(row.get(column), operand))
            for column, tests in filters.items()
            for name, operand in tests.items()
        )
    except (TypeError, ValueError) as mismatch:
        raise Refusal(invalid_request(str(mismatch))) from None


def _typed_like(value, operand):
    """The SDK sends the numbers of a query as text."""
    if isinstance(operand, list):
        return [_typed_like(value, each) for each in operand]
    return float(operand) if isinstance(operand, str) and type(value) in (int, float) else operand


def ordered(rows, order):
    """Sort by pairs of column and direction. Null counts as the largest value."""
    for column, direction in reversed(order):
        require(direction in ("asc", "desc"), f"unknown direction {direction}")
        rows = sorted(
            rows,
            key=lambda row, column=column: (row.get(column) is None, row.get(column)),
            reverse=direction == "desc",
        )
    return rows
