"""Addresses that the tests of another process cannot be given meanwhile."""

import socket


def free_address():
    """An address on loopback that a server may listen on, now or after a restart.

    The end that hangs up first keeps its port for a minute, in the state TIME_WAIT. The system
    then gives that port to a server that names it, but to none that asks for any free one.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        with socket.create_connection((host, port)) as caller:
            listener.accept()[0].close()
            caller.recv(1)
    return f"{host}:{port}"
