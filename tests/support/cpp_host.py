"""Drives tests/cpp/consumer/host.cpp, with the names of the Python runtime."""

import io
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ROOT = Path(__file__).parents[2]
BUILT = ROOT / "build/cpp"
BAD_ARGUMENT, BAD_FILE, UNAVAILABLE, MISMATCH, FAILURE = range(1, 6)
MARKUP, TEXT, EMBEDDINGS = range(3)


class HostError(Exception):
    def __init__(self, kind, error):
        super().__init__(error)
        self.kind = int(kind)


class Host:
    def __init__(self, program, folder):
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self._process = subprocess.Popen(
            [program, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            errors="replace",
        )

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0, "the host, or a sanitizer, failed: see stderr"

    def ask(self, call, **fields):
        for name, value in fields.items():
            if isinstance(value, np.ndarray):
                value.tofile(path := self._folder / f"given-{name}")
                fields[name] = path
        given = [f"{key}={value}" for key, value in fields.items() if value is not None]
        print(f"call={call}", *given, sep="\t", file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "the host, or a sanitizer, failed: see stderr"
        reply = dict(field.split("=", 1) for field in line.replace("\v", "\n").split("\t")[:-1])
        if "error" in reply:
            raise HostError(**reply)
        return SimpleNamespace(**reply)

    def load(self, folder, backend="onnxruntime", bundle=None, **options):
        return self.ask("load", folder=folder, backend=backend, bundle=bundle, **options)

    def read(self, path):
        width = int(self.ask("read", path=path).width)
        return self._array("pixels", np.uint8).reshape(-1, width, 3)

    def prepare(self, image, **options):
        reply = self.ask("prepare", **given_as(image, **options))
        return self._array("pixels", np.uint8), (int(reply.rows), int(reply.columns))

    def encode(self, image, **options):
        reply = self.ask("encode", **given_as(image, **options))
        return SimpleNamespace(
            embeddings=self._array("embeddings", np.float32).reshape(-1, int(reply.width)),
            keep=self._array("keep", bool).reshape(int(reply.tiles), int(reply.tokens)),
            grid=(int(reply.rows), int(reply.columns)),
        )

    def pieces(self, image, question):
        """For a frame or tiles. `question` is bytes."""
        given = given_as(image, question=np.frombuffer(question, np.uint8))
        numbers = np.array(self.ask("pieces", **given).pieces.split(), int).reshape(-1, 6)
        texts, positions = (
            io.BytesIO((self._folder / x).read_bytes()) for x in ("texts", "positions")
        )
        return [
            SimpleNamespace(
                kind=kind,
                text=texts.read(length).decode(),
                rows=slice(first, first + count),
                positions=np.frombuffer(positions.read(4 * planes * count), np.int32).reshape(
                    planes, count
                ),
                extent=extent,
            )
            for kind, length, first, count, planes, extent in numbers.tolist()
        ]

    def generate(self, image, question, **options):
        self.ask("generate", ids=np.array(question, np.int32), **given_as(image, **options))
        return self._array("ids", np.int32)

    def unmask(self, ids, **options):
        self.ask("unmask", ids=np.array(ids, np.int32), **options)
        return self._array("ids", np.int32)

    def _array(self, name, dtype):
        return np.fromfile(self._folder / name, dtype)


def given_as(image, *, bgr=False, gap=0, **options):
    """A path, prepared tiles, or a frame with `gap` bytes between its rows and none after."""
    if isinstance(image, Path):
        return {"path": image, **options}
    if hasattr(image, "grid"):
        return {"pixels": image.pixels, "rows": image.grid[0], "columns": image.grid[1], **options}
    height, width, _ = (rgb := np.asarray(image)).shape
    rows = np.pad((rgb[..., ::-1] if bgr else rgb).reshape(height, -1), ((0, 0), (0, gap)))
    sizes = {"width": width, "height": height, "stride": rows.shape[1], "order": int(bgr)}
    return {"pixels": rows.ravel()[: rows.size - gap], **sizes, **options}
