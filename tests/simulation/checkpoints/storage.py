"""Storage in memory, with the faults that real storage has. The real `Repository` runs on it."""

import errno
import os


class MemoryStorage:
    concurrency, has_exclusive_put = 1, True

    def __init__(self, rng, capacity=None):
        self.rng, self.capacity = rng, capacity
        self.files = {}  # by folder, and then by name
        self.links = set()  # step folders that are links into another run's
        self.failing = []  # (the verbs, the errno, the share of calls) of each fault that is on
        self.garbles = 0  # how many of the next reads return wrong bytes, once each
        self.hangs = 0
        self.on_delete = self.on_put = lambda key: None
        self._garbled = set()

    def put(self, key, chunks, *, size=0, exclusive=False, executable=False):
        folder, _, name = key.rpartition("/")
        old = self.files.get(folder, {}).get(name)
        if exclusive and self.has_exclusive_put and old is not None:
            raise FileExistsError(errno.EEXIST, "File exists")
        data, code = b"".join(chunks), self._fault("put")
        if (
            self.capacity is not None
            and name.endswith(".pickle")
            and not old
            and self.used() >= self.capacity
        ):
            code = errno.ENOSPC
        if code:  # nothing, a part or all of it may have been written
            landed = self.rng.choice((None, 0, len(data) // 2, len(data))) if code == errno.EIO else None
            if landed is not None and (
                self.has_exclusive_put or landed == len(data)
            ):  # a bucket's put is whole
                self._write(folder, name, data[:landed] + (old or b"")[landed:])
            raise OSError(code, os.strerror(code))
        self._write(folder, name, data)

    def get(self, key, offset, size):
        self._fail("get")
        folder, _, name = key.rpartition("/")
        if name not in self.files.get(folder, ()):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", key)
        data = self.files[folder][name][offset : offset + size]
        if self.garbles and data and key not in self._garbled:
            self.garbles -= 1
            self._garbled.add(key)
            return bytes(len(data))
        return data

    def list(self, prefix):
        self._fail("list")
        if prefix:
            return dict.fromkeys(self.files.get(prefix, ()), "file")
        return {name: "link" if name in self.links else "folder" for name in self.files}

    def delete(self, key, *, size=0):
        self._fail("delete")
        folder, _, name = key.rpartition("/")
        if name in self.files.get(folder, ()):
            self.on_delete(key)
            del self.files[folder][name]
        elif not name and not self.files.get(folder):
            self.files.pop(folder, None)

    def used(self):
        """Count the shares that have data."""
        return sum(name.endswith(".pickle") for names in self.files.values() for name in names)

    def _write(self, folder, name, data):
        self.files.setdefault(folder, {})[name] = data
        self.on_put(f"{folder}/{name}")

    def _fault(self, verb):
        for verbs, code, share in self.failing:
            if verb in verbs and self.rng.random() < share:
                return code
        return None

    def _fail(self, verb):
        if self.failing and (code := self._fault(verb)):
            raise OSError(code, os.strerror(code))
