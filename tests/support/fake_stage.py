"""One stage on the fake driver's memory: what both GPU libraries' doubles execute."""

import numpy as np
import onnx_ir as ir

from tests.support.half import rounding_session

DOUBLES = ["tensorrt", "tensorrt_rtx", "cuda", "torch"]
TYPES = {
    "tensor(float)": np.float32,
    "tensor(int32)": np.int32,
    "tensor(uint8)": np.uint8,
    "tensor(bool)": np.bool_,
}


class FakeStage:
    def __init__(self, driver, path):
        self.driver, self.session = driver, rounding_session(path)
        self.has_loop = any(node.op_type == "Loop" for node in ir.load(path).graph)
        self.inputs = {port.name: port for port in self.session.get_inputs()}
        self.outputs = {port.name: port for port in self.session.get_outputs()}

    def type_of(self, name):
        return TYPES[(self.inputs | self.outputs)[name].type]

    def run(self, addresses, shapes, copies=()):
        view = self.driver.view
        feeds = {n: view(addresses[n], shapes[n], self.type_of(n)) for n in self.inputs}
        feeds.update(copies)
        for name in feeds.keys() & {"slots", "keys"}:
            assert feeds[name].min() >= -1 and feeds[name].max() < shapes["features"][1]
        for name, result in zip(self.outputs, self.session.run(None, feeds), strict=True):
            assert shapes.get(name, result.shape) == result.shape
            view(addresses[name], result.shape, result.dtype)[...] = result
