"""The script that an instance runs when it starts, and again after every restart."""

from __future__ import annotations

import shlex
from pathlib import Path

from ...packing import strip_source
from ..base import Launch

_SCRIPT = """\
#!/bin/sh
find_python() {{
  for python in /venv/main/bin/python /opt/conda/bin/python python3; do
    command -v "$python" >/dev/null && return
  done
  return 1
}}
find_python || timeout 90 sh -c 'apt-get update && apt-get install -y python3 python3-pip'
while :; do
  if find_python; then
    "$python" -I - <<'END_OF_WATCHDOG'
{watchdog}
END_OF_WATCHDOG
  fi
  echo 'remotegpu: the watchdog cannot run (the image needs Python 3.9 or newer)'
  curl -sS -m 10 -X DELETE -H "Authorization: Bearer ${{CONTAINER_API_KEY:-}}" \\
    {api}"/api/v0/instances/${{CONTAINER_ID:-}}/"
  sleep 5
done
"""


def onstart_script(launch: Launch, api: str, lease: float) -> str:
    orders = {
        "api": api,
        "paid_until": launch.paid_until,
        "latest": launch.latest,
        "lease": lease,
        "public_key": launch.public_key,
        "loader": launch.loader,
    }
    source = strip_source(Path(__file__).with_name("watchdog.py").read_text())
    return _SCRIPT.format(watchdog=f"{source}\nmain({orders!a})", api=shlex.quote(api))
