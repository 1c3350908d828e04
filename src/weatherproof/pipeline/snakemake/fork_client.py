"""Runs a job in a fork server that has its imports loaded, or else in this process.

python -m weatherproof.pipeline.snakemake.fork_client MODULE SCRIPT SUBJECT LOG

Either way it behaves as `python -m MODULE SCRIPT SUBJECT LOG` does. Every job starts this module,
so it imports only small parts of the standard library.

The protocol, over a Unix socket:
1. The client sends one byte with its three standard streams, then a line of JSON.
2. The server sends STARTED, or closes the connection to decline.
3. The client sends one byte for each signal that it receives. If it disconnects, the job is killed.
4. The server sends the job's exit code as decimal text, negative for a signal.
"""

import json
import os
import signal
import socket
import sys
from contextlib import suppress

DIRECTORY_VARIABLE = "WEATHERPROOF_FORK_SERVERS"
FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
STARTED = b"+"


def get_socket_path(directory: str, script: str, thread_count: int | str) -> str:
    return f"{directory}/{os.path.basename(script)}-{thread_count}"


def request_job(connection: socket.socket, arguments: list[str]) -> bool:
    """Return whether a server has started the job with these `arguments` of the runner."""
    request = {"arguments": arguments, "environment": dict(os.environ), "directory": os.getcwd()}
    try:
        directory, thread_count = os.environ[DIRECTORY_VARIABLE], os.environ["OMP_NUM_THREADS"]
        connection.connect(get_socket_path(directory, arguments[0], thread_count))
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(f"{json.dumps(request)}\n".encode())
        return connection.recv(1) == STARTED
    except (KeyError, OSError):
        return False


def wait_for_job(connection: socket.socket) -> int:
    """Forward signals until the job ends. Return its exit code, or 128 + N for signal N."""

    def forward_signal(signal_number: int, frame: object) -> None:
        with suppress(OSError):
            connection.send(bytes([signal_number]))

    for signal_number in FORWARDED_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal_number, forward_signal)
    reply = b""
    with suppress(ConnectionResetError):
        reply = connection.recv(16)
    if not reply:
        sys.exit("The fork server was killed before it reported the job's exit code.")
    return int(reply) if int(reply) >= 0 else 128 - int(reply)


def main(module: str, *arguments: str) -> None:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            if request_job(connection, list(arguments)):
                sys.exit(wait_for_job(connection))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    os.execv(sys.executable, [sys.executable, "-P", "-m", module, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
