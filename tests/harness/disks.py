"""Small disks that can fill up and lose power: ext4 images on loop devices. They need root."""

import contextlib
import errno
import fcntl
import os
import struct
import subprocess
from pathlib import Path

from harness.servers import folder_bytes

EXT4_IOC_SHUTDOWN, NOLOGFLUSH = 0x8004_587D, 2
BLOCK_BYTES = 4096


class Disk:
    """A file system that is mounted at `path`, with its image beside that."""

    def __init__(self, path, size_bytes):
        self.path, self._image, self._filler = path, path.with_suffix(".img"), path / "filler"
        with open(self._image, "wb") as image:
            image.truncate(size_bytes)
        subprocess.run(["mkfs.ext4", "-q", "-m0", f"-b{BLOCK_BYTES}", self._image], check=True)
        self._mount()

    def fill(self):
        """Takes all the room that is free now."""
        with open(self._filler, "ab") as filler:
            for piece_bytes in 256 * BLOCK_BYTES, 16 * BLOCK_BYTES, BLOCK_BYTES:
                try:
                    while True:
                        end = os.fstat(filler.fileno()).st_size
                        os.posix_fallocate(filler.fileno(), end, piece_bytes)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise

    def make_room(self):
        self._filler.unlink()
        # ext4 hands the blocks out again only after its journal has the removal.
        self.sync()

    def sync(self):
        subprocess.run(["sync", "--file-system", self.path], check=True)

    def lose_power(self):
        """Drops all that has not reached the device, and mounts what is left."""
        with contextlib.ExitStack() as stack:
            root = os.open(self.path, os.O_RDONLY)
            stack.callback(os.close, root)
            # The call stops whichever file system it is given, so it must never get another.
            device = os.fstat(root).st_dev
            backing = Path(
                f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/loop/backing_file"
            )
            assert self._image.samefile(backing.read_text().strip())
            fcntl.ioctl(root, EXT4_IOC_SHUTDOWN, struct.pack("I", NOLOGFLUSH))
        self._unmount()
        self._mount()

    def _mount(self):
        self.path.mkdir()
        subprocess.run(["mount", "--no-mtab", "-o", "loop", self._image, self.path], check=True)

    def _unmount(self):
        subprocess.run(["umount", "--no-mtab", "--lazy", self.path], check=True)
        # Mount namespaces that were made meanwhile have copies of the mount. This ends them too.
        self.path.rmdir()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._unmount()
        self._image.unlink()


def give_disk(server, folder, size_bytes):
    """Moves a server that has not started to a new disk in `folder`, and returns the disk."""
    server.disk = Disk(folder / f"disk-{server.port}", size_bytes)
    server.folder = server.disk.path / "tables"
    return server.disk


def cut_power(servers):
    """Ends these servers as a power loss does. Returns by how much their folders shrank."""
    for server in servers:
        server.process.kill()
    lost_bytes = 0
    for server in servers:
        server.process.wait()
        before = folder_bytes(server.folder)
        server.disk.lose_power()
        lost_bytes += max(0, before - folder_bytes(server.folder))
    return lost_bytes
