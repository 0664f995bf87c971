"""What the results, taken together, say about the GPU: unused, or too few."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ..core.records import Report
from ..text import count, one_line

_WANTS_MORE_GPUS = re.compile(
    r"(multi|multiple|more|several|two|four|eight|[2-9]|[<>] ?1)\W{0,3}(\w+ )?(gpu|card|device)"
    r"|(gpus|cards|devices|device_count\W*) ?(<|>=?) ?\d|not enough (\w+ )?(gpu|card|device)",
    re.IGNORECASE,
)
_MOST_REASONS = 10


class GpuHints:
    def __init__(self) -> None:
        self.expects_gpu = False
        # By model of the matrix, which is empty outside one.
        self._skips: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._ran: set[str] = set()
        self.used_gpu: set[str] = set()

    def note(self, model: str, outcome: str, reports: Sequence[Report]) -> None:
        if outcome == "skipped":
            reason = next((report.skip[2] for report in reports if report.skip), "")
            self._skips[model][one_line(reason.removeprefix("Skipped: "))] += 1
        else:
            self._ran.add(model)

    def problems(self) -> Iterator[str]:
        for model, reasons in self._skips.items():
            if self.expects_gpu and model not in self._ran:
                lines = (f"\n  {n} x {why}" for why, n in reasons.most_common(_MOST_REASONS))
                yield (
                    f"Every selected test was skipped{_on(model)}, so nothing was tested:"
                    f"{''.join(lines)}\nIf that is as it should be, empty `check`."
                )

    def warnings(self) -> Iterator[str]:
        for model in sorted(self._ran - self.used_gpu) if self.expects_gpu else ():
            yield (
                f"No test used the GPU{_on(model)}, unless in a process of its own. "
                "Does the suite need an option or a variable (`env`) to choose it?"
            )
        for model, reasons in self._skips.items():
            wanting = sum(n for why, n in reasons.items() if _WANTS_MORE_GPUS.search(why))
            if wanting:
                yield (
                    f"{count(wanting, 'test')} skipped for want of more GPUs{_on(model)}. "
                    "A test sees one card unless it is marked @pytest.mark.remote_gpu(count=2)."
                )


def _on(model: str) -> str:
    return f" on {model}" if model else ""
