"""Keeps a descriptor open for a while after this process has died, however it dies.

Before Linux 7.3, rocket uses freed memory if a file is closed while one of its jobs runs, and a process that is killed
closes its files at once. So a shell holds a copy of the descriptor until the jobs must be over.
"""

import os
import socket
import subprocess
import sys
from contextlib import suppress

# Its stdout is the descriptor, to which it writes nothing. Each line on its stderr says how long to wait once that
# socket is closed. It runs in the background, so that the host has no child to wait for.
_SCRIPT = """
trap '' HUP INT QUIT TERM
{ seconds=1; while read -r line; do seconds=$line; done; exec sleep "$seconds"; } <&2 &
"""


class DescriptorKeeper:
    """A shell in a session of its own, which ignores the signals that stop a service."""

    def __init__(self, descriptor: int) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            try:
                subprocess.run(
                    ["/bin/sh", "-c", _SCRIPT, "pydelegate-keeper"],
                    stdin=subprocess.DEVNULL,
                    stdout=descriptor,
                    stderr=theirs.fileno(),
                    cwd="/",
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    start_new_session=True,
                )
            except OSError as error:
                print(
                    f"pydelegate: cannot start /bin/sh ({error.strerror}), so killing this process during an invoke "
                    "may crash a kernel before Linux 7.3",
                    file=sys.stderr,
                )

    def keep_for(self, seconds: int) -> None:
        """Say how long the descriptor must outlive this process."""
        with suppress(OSError):  # the shell has been killed
            self._socket.send(b"%d\n" % seconds, socket.MSG_NOSIGNAL)
