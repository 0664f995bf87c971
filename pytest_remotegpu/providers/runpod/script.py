"""The shell code by which a pod ends itself when its watchdog cannot run."""

from __future__ import annotations

import shlex
from urllib.parse import urlsplit

from .watchdog import DELETE_COMMANDS, DELETE_REQUESTS, POD, STOP_COMMANDS, STOP_REQUESTS

END_POD = "end_pod"
# NVIDIA's CUDA images have neither Python nor curl, but their CA certificates bring openssl.
# The trap covers a start command that RunPod has truncated, so this goes first and stays short.
_PREAMBLE = r"""request() {{
  auth="Authorization: Bearer $RUNPOD_API_KEY" json="Content-Type: application/json"
  if command -v curl; then
    curl -sS -m 10 -X "$1" -A pytest-remotegpu -H "$auth" -H "$json" -d "$3" {api}"$2"
  else
    {{ printf '%s\r\n' "$1 "{root}"$2 HTTP/1.1" {host_header} 'User-Agent: pytest-remotegpu' \
      "$auth" "$json" "Content-Length: ${{#3}}" 'Connection: close' ''; printf %s "$3"; }} |
    timeout 10 openssl s_client -quiet -verify_return_error -verify_hostname {host} -connect {peer}
  fi >/dev/null
}}
{end_pod}() {{
{steps}
}}
trap {end_pod} EXIT
"""


def _with_pod(text: str) -> str:
    return shlex.quote(text).replace(POD, "'\"$RUNPOD_POD_ID\"'")


def preamble(api: str) -> str:
    """Defines `END_POD`, which tries what the watchdog would: each delete, and then each stop."""
    steps = []
    for requests, commands in ((DELETE_REQUESTS, DELETE_COMMANDS), (STOP_REQUESTS, STOP_COMMANDS)):
        steps += [f"  request {' '.join(map(_with_pod, request))}" for request in requests]
        steps += [
            f'  timeout 10 runpodctl {words} "$RUNPOD_POD_ID" >/dev/null 2>&1' for words in commands
        ]
    url = urlsplit(api)
    words = {
        "api": api,
        "root": url.path,
        "host_header": f"Host: {url.netloc}",
        "host": url.hostname or "",
        "peer": f"{url.hostname}:{url.port or 443}",
    }
    quoted = {name: shlex.quote(word) for name, word in words.items()}
    return _PREAMBLE.format(end_pod=END_POD, steps="\n".join(steps), **quoted)
