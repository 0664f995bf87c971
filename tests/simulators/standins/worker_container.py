"""Keeps Vast's Worker inside its simulated container: its files in /etc, and its ports."""

import asyncio
import builtins
import ssl


def confine(folder):
    real_open, real_load = builtins.open, ssl.SSLContext.load_cert_chain
    real_listen = asyncio.BaseEventLoop.create_server

    def moved(path):
        return f"{folder}/{path[5:]}" if str(path).startswith("/etc/instance.") else path

    def open_moved(file, *args, **options):
        return real_open(moved(file), *args, **options)

    def load_moved(context, certfile, keyfile):
        return real_load(context, moved(certfile), moved(keyfile))

    def listen_on_loopback(loop, factory, host, *args, **options):
        return real_listen(loop, factory, "127.0.0.1", *args, **options)

    builtins.open, ssl.SSLContext.load_cert_chain = open_moved, load_moved
    asyncio.BaseEventLoop.create_server = listen_on_loopback
