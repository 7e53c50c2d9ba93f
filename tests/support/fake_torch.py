"""A double of `torch.cuda` on the fake driver. The operators are PyTorch's own, on the CPU."""

import contextlib
import inspect

import torch

from focus_runtime.torch_graphs import on_gpu


def install(driver, patch):
    streams, enqueue = [], on_gpu.Stage.enqueue
    begin = inspect.signature(torch.cuda.CUDAGraph.capture_begin)

    class Graph:
        def capture_begin(self, **options):
            begin.bind(self, **options)
            driver.cuStreamBeginCapture(streams[-1], driver.CUstreamCaptureMode(2))

        def capture_end(self):
            self.work, driver.capturing = driver.capturing, None

        def replay(self):
            driver.enqueue(streams[-1], "graph", lambda: [work() for work in self.work])

    @contextlib.contextmanager
    def stream(handle):
        streams.append(handle)
        yield
        streams.pop()

    def enqueue_later(stage):
        bound = on_gpu.Stage.__new__(on_gpu.Stage)  # a graph keeps the addresses that it captured
        vars(bound).update(vars(stage))
        driver.enqueue(streams[-1], "stage", lambda: enqueue(bound))

    patch.setattr(torch.cuda, "is_available", lambda: True)
    patch.setattr(torch.cuda, "ExternalStream", lambda handle, device: handle)
    patch.setattr(torch.cuda, "stream", stream)
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch, "compile", lambda module: module)
    patch.setattr(on_gpu, "GPU", torch.device("cpu"))
    patch.setattr(on_gpu, "view", lambda *tensor: torch.from_numpy(driver.view(*tensor)))
    patch.setattr(on_gpu.Stage, "enqueue", enqueue_later)
