"""Loaded into every Python process of a trainer: refuses, and records, any attempt to reach another host."""

import os
import socket
import sys

LOCAL = {None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::", socket.gethostname()}


def refuse_other_hosts(event: str, args: tuple) -> None:
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in LOCAL:
        with open(os.environ["TRAINER_REFUSED_HOSTS"], "a") as record:
            print(host, file=record)
        raise OSError(f"a trainer under test may not reach {host}")


sys.addaudithook(refuse_other_hosts)
