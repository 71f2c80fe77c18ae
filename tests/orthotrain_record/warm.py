"""A stand-in for `python SCRIPT` that has imported torch already, which saves seconds a start.

`warm.py SOCKET --serve MODULE...` imports the modules, and serves until its input is closed.
`warm.py SOCKET SCRIPT ARGUMENT...` has a fork of that server run the script, and waits for it.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import traceback
from pathlib import Path


def serve(server, address, modules):
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    server.bind(address)
    server.listen()
    print("ready", flush=True)
    while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
        with server.accept()[0] as client:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                client.send(bytes([run(client)]))
                os._exit(0)


def run(client):
    message, streams, *_ = socket.recv_fds(client, 2**17, 2)
    sys.argv, environment, folder = json.loads(message)
    os.dup2(streams[0], 1)
    os.dup2(streams[1], 2)
    os.environ.update(environment)
    os.chdir(folder)
    paths = environment["PYTHONPATH"].split(os.pathsep)
    sys.path[:1] = [str(Path(sys.argv[0]).parent), *paths]
    sys.modules.pop("sitecustomize", None)
    try:
        importlib.import_module("sitecustomize")
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
    return 0


if __name__ == "__main__":
    address, *arguments = sys.argv[1:]
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if arguments[0] == "--serve":
        serve(connection, address, arguments[1:])
    else:
        connection.connect(address)
        request = json.dumps([arguments, dict(os.environ), str(Path.cwd())])
        socket.send_fds(connection, [request.encode()], [1, 2])
        sys.exit((connection.recv(1) or b"\1")[0])
