#!/usr/bin/env bash
# Builds Dockerfile.ci without a Docker engine, and runs a shard in the result through its sshd.
#
#   sudo scripts/check_image.sh [FOLDER]
#
# The base is a minimal Debian, without CUDA or torch. It is made in FOLDER, if given, and used
# again from there. Needs buildah, debootstrap, ssh and the project's .venv.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

fail() {
  echo "$1" >&2
  exit 1
}

[ "$(id -u)" -eq 0 ] || fail "Run this as root, which debootstrap and chroot need."
for tool in buildah debootstrap ssh ssh-keygen; do
  command -v "$tool" >/dev/null || fail "This needs $tool. Install it."
done
[ -x "$root/.venv/bin/remotegpu" ] || fail "Make .venv first: python3 scripts/dev.py example"

work=$(mktemp -d)
base=${1:-$work/base}
clean_up() {
  [ -s "$work/shared/sshd.pid" ] && kill "$(cat "$work/shared/sshd.pid")"
  wait
  rm -rf --one-file-system "$work"
}
trap clean_up EXIT

export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
build() {
  buildah --root "$work/storage" --runroot "$work/run" "$@"
}

if [ ! -x "$base/usr/bin/pip" ]; then
  debootstrap --variant=minbase --include=python3,python3-pip,ca-certificates bookworm "$base"
fi
container=$(build from scratch)
build add -q "$container" "$base" /
# Behind a proxy, pip must trust what this computer trusts.
build add -q "$container" /etc/ssl/certs/ca-certificates.crt /etc/trusted.crt
build config --env PIP_CERT=/etc/trusted.crt \
  --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
build commit -q --rm "$container" base

mkdir "$work/context" "$work/shared" "$work/bin" "$work/project"
build bud --pull-never --build-arg BASE=localhost/base -t ci -f "$root/Dockerfile.ci" "$work/context"

container=$(build from --pull-never localhost/ci)
build run "$container" sh -c '! ls /etc/ssh/ssh_host_* 2>/dev/null' || fail "It has host keys."
ssh-keygen -q -t ed25519 -N "" -f "$work/key"
build add -q --chmod 600 "$container" "$work/key.pub" /root/.ssh/authorized_keys
port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
build run -v "$work/shared:/shared" "$container" \
  /usr/sbin/sshd -D -e -o "ListenAddress=127.0.0.1:$port" -o PidFile=/shared/sshd.pid &
until [ -s "$work/shared/sshd.pid" ]; do
  kill -0 $! 2>/dev/null || fail "Its sshd did not start."
  sleep 0.2
done

cat >"$work/ssh_config" <<END
IdentityFile $work/key
IdentitiesOnly yes
UserKnownHostsFile $work/known_hosts
StrictHostKeyChecking accept-new
END
printf '#!/bin/sh\nexec %q -F %q "$@"\n' "$(command -v ssh)" "$work/ssh_config" >"$work/bin/ssh"
chmod +x "$work/bin/ssh"

cat >"$work/project/test_image.py" <<'END'
import ctypes
import subprocess
import sysconfig
from pathlib import Path

import pytest


def test_this_is_the_image():
    assert Path("/root/.no_auto_tmux").exists() and Path("/shared/sshd.pid").exists()
    assert pytest.__file__.startswith("/usr/local/lib/")


def test_an_extension_compiles(tmp_path):
    source, library = tmp_path / "answer.cpp", tmp_path / "answer.so"
    source.write_text('#include <Python.h>\nextern "C" int answer() { return 42; }\n')
    headers = sysconfig.get_paths()["include"]
    subprocess.run(["g++", "-shared", "-fPIC", "-I", headers, "-o", library, source], check=True)
    assert ctypes.CDLL(str(library)).answer() == 42


@pytest.mark.parametrize("tool", ["curl", "git", "ninja", "rsync", "uv"])
def test_tool(tool):
    subprocess.run([tool, "--version"], check=True)
END
cd "$work/project"
PATH="$work/bin:$PATH" XDG_STATE_HOME="$work/state" XDG_CACHE_HOME="$work/cache" \
  "$root/.venv/bin/remotegpu" run -v --remote-gpu-provider=ssh \
  --remote-gpu-hosts="root@127.0.0.1:$port" --remote-gpu-check= --remote-gpu-install=
