"""A server on loopback that reads requests as vLLM 0.36 does, and answers with their digest."""

import base64
import hashlib
import io
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch

START, IMAGE = 1, 259


def digest(embeddings, question, grid=None):
    asked = np.asarray(embeddings).tobytes() + repr((embeddings.shape[0], question, grid)).encode()
    return hashlib.sha256(asked).hexdigest()[:12]


def tensor(text):
    file = io.BytesIO(data := base64.b64decode(text, validate=True))
    if data.startswith(b"\x93NUMPY"):
        return torch.from_numpy(np.load(file))
    return torch.load(file, weights_only=True)


def read_part(part):
    """One image's embeddings, and its grid if it has one."""
    data = part[part["type"]]
    if isinstance(data, str):
        embeddings, grid = tensor(data), None
    else:
        embeddings, grid = tensor(data["image_embeds"]), tensor(data["image_grid_thw"])
        assert grid.dtype == torch.int64 and grid.prod() // 4 == len(embeddings)
    assert part["type"] == "image_embeds" and embeddings.ndim == 2
    return embeddings, None if grid is None else grid.tolist()


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = {"tiny": None}  # and each one's checkpoint
        self.key, self.takes_embeddings, self.context, self.template_starts = None, True, 999, False
        self.instead = lambda handler, body: False  # true if it has replied to a chat
        self.bodies, self.keys = [], []


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):  # a client that gave up
            super().handle()

    def reply(self, status, data, **headers):
        body = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        return True

    def refuse(self, status, message):
        return self.reply(status, {"error": {"message": message, "code": status}})

    def refused(self, path):
        server = self.server
        server.keys.append(given := self.headers["Authorization"])
        if server.key and given != f"Bearer {server.key}":
            return self.reply(401, {"error": "Unauthorized"})
        return self.path != path and self.reply(404, {"detail": "Not Found"})

    def do_GET(self):
        if not self.refused("/v1/models" if self.server.models else None):
            cards = [{"id": name, "root": root} for name, root in self.server.models.items()]
            self.reply(200, {"object": "list", "data": cards})

    def do_POST(self):
        data = self.rfile.read(size := int(self.headers["Content-Length"]))
        if len(data) == size and not self.refused("/v1/chat/completions"):
            self.server.bodies.append(body := json.loads(data))
            self.server.instead(self, body) or self.chat(body)

    def chat(self, body):
        server = self.server
        if not server.takes_embeddings:
            return self.refuse(400, "You must set `--enable-mm-embeds` to input `image_embeds`")
        ((image, text),) = (message["content"] for message in body["messages"])
        embeddings, grid = read_part(image)
        starts = body.get("add_special_tokens", False) + server.template_starts
        ids = [START] * starts + [7] + [IMAGE] * len(embeddings) + list(text["text"].encode())
        if len(ids) > server.context:
            reason = f"Input length ({len(ids)}) exceeds model's maximum context length"
            return self.refuse(400, f"{reason} ({server.context}).")
        whole = " " + digest(embeddings, text["text"], grid)
        answer = whole[: body["max_tokens"]]
        choice = {"message": {"role": "assistant", "content": answer}}
        choice |= {"finish_reason": "stop" if answer == whole else "length"}
        reply = {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}
        if body.get("return_token_ids"):
            reply["prompt_token_ids"], choice["token_ids"] = ids, list(answer.encode())
        return self.reply(200, reply)


@contextmanager
def serving():
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
