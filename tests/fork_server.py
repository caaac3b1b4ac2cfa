"""Runs `python -m vally` in a fork of a process that has already imported the libraries.

Those imports are most of a short command's time, and the tests run thousands of commands. No module of this
project is preloaded. The client passes its arguments, environment, working directory and standard streams,
and exits as the fork does. The fork receives none of the client's signals, but is killed if the client dies.
"""

import marshal
import os
import socket
import sys

LIBRARIES = [
    "ahocorasick_rs",
    "anyio._backends._asyncio",
    "argparse",
    "genai_prices.data",
    "hashlib",
    "httpcore2",
    "httpx2",
    "jinja2.sandbox",
    "json",
    "msgspec",
    "pathlib",
    "psutil",
    "regex",
    "regress",
    "shutil",
    "statistics",
    "subprocess",
    "tempfile",
    "wcmatch.glob",
    "yaml",
]
_MAX_REQUEST_BYTES = 2**17


def run_client(server_fd, args):
    reply_socket, remote_socket = socket.socketpair()
    with socket.socket(fileno=server_fd) as server, remote_socket:
        request = marshal.dumps((args, dict(os.environ), os.getcwd()))
        socket.send_fds(server, [request], [0, 1, 2, remote_socket.fileno()])
    exit_code = int(reply_socket.recv(16))
    if exit_code < 0:
        import signal

        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.raise_signal(-exit_code)
    os._exit(exit_code)


def fork_for_request(server_fd):
    """Serve requests until the socket closes. Return only in a fork, with its request and descriptors."""
    import gc
    import importlib
    import signal

    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=server_fd) as server:
        while True:
            request, fds, *_ = socket.recv_fds(server, _MAX_REQUEST_BYTES, 4)
            if not request:
                os._exit(0)
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return marshal.loads(request), fds
            for fd in fds:
                os.close(fd)


def supervise_command(pid, reply_fd):
    """Send the exit code of `pid` to the client, or kill `pid` if the client exits first."""
    import signal
    import threading

    def kill_after_client_exit():
        os.read(reply_fd, 1)
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_after_client_exit, daemon=True).start()
    os.write(reply_fd, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def exit_without_finalization(exit_code):
    """Exit as a child of `multiprocessing` does. Freeing the inherited modules would copy all their pages."""
    import atexit
    import threading

    threading._shutdown()
    atexit._run_exitfuncs()
    sys.__stdout__.flush()
    sys.__stderr__.flush()
    os._exit(exit_code)


def run_server(server_fd):
    import runpy

    (args, environment, directory), (*stream_fds, reply_fd) = fork_for_request(server_fd)
    if pid := os.fork():
        supervise_command(pid, reply_fd)
    for target_fd, fd in enumerate(stream_fds):
        os.dup2(fd, target_fd)
        os.close(fd)
    os.close(reply_fd)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = args
    sys.path.insert(0, directory)
    try:
        runpy.run_module("vally", run_name="__main__", alter_sys=True)
    except SystemExit as request:
        exit_without_finalization(request.code or 0)


if __name__ == "__main__":
    if sys.argv[1] == "client":
        run_client(int(sys.argv[2]), sys.argv[3:])
    else:
        run_server(int(sys.argv[2]))
