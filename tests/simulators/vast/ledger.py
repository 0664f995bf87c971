"""What one instance has cost."""

import time

from tests.simulators.vast.market import disk_per_hour


class Meter:
    def __init__(self, per_hour):
        self.per_hour = per_hour
        self._spans = []

    def start(self):
        if not self._spans or self._spans[-1][1] is not None:
            self._spans.append([time.monotonic(), None])

    def stop(self):
        if self._spans and self._spans[-1][1] is None:
            self._spans[-1][1] = time.monotonic()

    def dollars(self):
        seconds = sum((end or time.monotonic()) - start for start, end in self._spans)
        return seconds * self.per_hour / 3600


class Ledger:
    def __init__(self, offer, disk_gb, bid):
        self.gpu = Meter(bid or offer.get("dph_base") or 0)
        self.disk = Meter(disk_per_hour(offer.get("storage_cost"), disk_gb))
        self.downloaded_gb = 0
        self._per_downloaded_gb = offer.get("inet_down_cost") or 0
        self.disk.start()

    @property
    def per_hour(self):
        return self.gpu.per_hour + self.disk.per_hour

    def items(self):
        return {
            "gpu": self.gpu.dollars(),
            "disk": self.disk.dollars(),
            "bwd": self.downloaded_gb * self._per_downloaded_gb,
            "bwu": 0.0,
        }

    def total(self):
        return sum(self.items().values())
