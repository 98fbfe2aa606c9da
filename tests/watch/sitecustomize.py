"""Runs first in each Python process of a test. It blocks, and records, any reach beyond loopback."""

import os
import sys

LOOPBACK = {None, "", "localhost", "127.0.0.1", "::1"}
ADDRESS_AT = {"socket.connect": 1, "socket.sendto": 1, "socket.sendmsg": 1}
HOST_AT = {"socket.getaddrinfo": 0, "socket.gethostbyname": 0}


def watch(event, arguments):
    if event in HOST_AT:
        host = arguments[HOST_AT[event]]
    elif event in ADDRESS_AT and isinstance(address := arguments[ADDRESS_AT[event]], tuple):
        host = address[0]
    else:
        return
    if host not in LOOPBACK and (record := os.environ.get("NETWORK_RECORD")):
        with open(record, "a") as file:  # noqa: PTH123
            file.write(f"{event} {host}\n")
        raise OSError(f"{host} is beyond loopback")


sys.addaudithook(watch)
