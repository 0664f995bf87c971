"""The body of a request to the gateway, or of its reply: a checksum, a JSON line, and bytes."""

from __future__ import annotations

import hashlib
import json
import zlib
from typing import Any

MAX_PAYLOAD_BYTES = 1 << 20
MAX_PACKET_BYTES = MAX_PAYLOAD_BYTES + 4096
# How far a chunk of input may start beyond the first byte that has not arrived.
WRITE_WINDOW_BYTES = 8 * MAX_PAYLOAD_BYTES
# How long the gateway holds a request for output, far below any proxy's limit.
LONGEST_POLL_S = 3.0
# Flips each byte's top bit. A proxy's firewall may block a body that reads as source code.
_SCRAMBLE = bytes(byte ^ 0x80 for byte in range(256))


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _packet_tag(content: bytes) -> bytes:
    return b"RGPU-HTTP1 %08x\n" % zlib.crc32(content)


def encode_packet(fields: dict[str, Any], payload: bytes = b"") -> bytes:
    content = json.dumps(fields).encode() + b"\n" + payload.translate(_SCRAMBLE)
    return _packet_tag(content) + content


def decode_packet(packet: bytes) -> tuple[dict[str, Any], bytes]:
    """Raises ValueError for a truncated packet, and for a proxy's error page."""
    tag, _, content = packet.partition(b"\n")
    line, _, payload = content.partition(b"\n")
    if len(packet) > MAX_PACKET_BYTES or len(line) > 900 or tag + b"\n" != _packet_tag(content):
        raise ValueError("not a packet")
    try:
        fields = json.loads(line)
    except RecursionError:
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("not a packet")
    return fields, payload.translate(_SCRAMBLE)
