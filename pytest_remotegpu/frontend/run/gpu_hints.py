"""What the results, taken together, say about the GPU: unused, or too few."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ...core.model import Variant
from ...core.records import Report
from ...text import count, one_line

_WANTS_MORE_GPUS = re.compile(
    r"(multi|multiple|more|several|two|four|eight|[2-9]|[<>] ?1)\W{0,3}(\w+ )?(gpu|card|device)"
    r"|(gpus|cards|devices|device_count\W*) ?(<|>=?) ?\d|not enough (\w+ )?(gpu|card|device)",
    re.IGNORECASE,
)
_MOST_REASONS = 10
_SHOW_ALL = (
    "--remote-gpu-gpus-per-worker=all shows each test all of a machine's GPUs, "
    "and --remote-gpu-count=2 asks for a machine with two."
)
_RAISE_COUNT = "Each test saw all of its machine's GPUs; --remote-gpu-count asks for more."


class GpuHints:
    def __init__(self) -> None:
        # The matrix entries whose machines are checked for a GPU.
        self.expect_gpu: set[Variant] = set()
        # Those whose workers have `gpus-per-worker=all`.
        self.see_all_gpus: set[Variant] = set()
        self._skips: defaultdict[Variant, Counter[str]] = defaultdict(Counter)
        self._ran: set[Variant] = set()
        self.used_gpu: set[Variant] = set()

    def note(self, variant: Variant, outcome: str, reports: Sequence[Report]) -> None:
        if outcome == "skipped":
            reason = next((report.skip[2] for report in reports if report.skip), "")
            self._skips[variant][one_line(reason.removeprefix("Skipped: "))] += 1
        else:
            self._ran.add(variant)

    def problems(self) -> Iterator[str]:
        for variant, reasons in self._skips.items():
            if variant in self.expect_gpu - self._ran:
                lines = (f"\n  {n} x {why}" for why, n in reasons.most_common(_MOST_REASONS))
                yield (
                    f"Every selected test was skipped{variant.where}, so nothing was tested:"
                    f"{''.join(lines)}\nIf that is as it should be, empty `check`."
                )

    def warnings(self) -> Iterator[str]:
        for variant in sorted(self.expect_gpu & self._ran - self.used_gpu, key=str):
            yield (
                f"No test used the GPU{variant.where}, unless in a process of its own. "
                "Does the suite need an option or a variable (`env`) to choose it?"
            )
        for variant, reasons in self._skips.items():
            wanting = sum(n for why, n in reasons.items() if _WANTS_MORE_GPUS.search(why))
            if wanting:
                advice = _RAISE_COUNT if variant in self.see_all_gpus else _SHOW_ALL
                yield (
                    f"{count(wanting, 'test')} skipped for want of more GPUs{variant.where}. "
                    f"{advice} Or mark only those tests with @pytest.mark.remote_gpu(count=2)."
                )
