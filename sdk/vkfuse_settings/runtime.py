"""The runtime directory: the daemon's sockets, locks and log."""

import os
import socket
from pathlib import Path

from vkfuse_settings.settings import SettingsError


class RuntimeDir:
    """An open runtime directory. Sockets are named through its descriptor, since their paths end at 107 bytes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._fd = os.open(path, os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            raise SettingsError(f"runtime_dir {path} cannot be used: {error.strerror}") from None
        owner = os.fstat(self._fd).st_uid
        if owner != os.geteuid():
            self.close()
            raise SettingsError(f"runtime_dir {path} belongs to user {owner}: name one of your own")
        self.link_path = f"/proc/self/fd/{self._fd}/link.sock"
        self.requests_path = f"/proc/self/fd/{self._fd}/requests.sock"
        self.daemon_lock = path / "daemon.lock"
        self.start_lock = path / "start.lock"
        self.log = path / "daemon.log"

    def dial(self) -> socket.socket | None:
        """A new connection to the daemon's Unix socket, or None if no daemon listens."""
        link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        link.settimeout(None)
        try:
            link.connect(self.link_path)
        except (FileNotFoundError, ConnectionRefusedError):
            link.close()
            return None
        return link

    def close(self) -> None:
        os.close(self._fd)
