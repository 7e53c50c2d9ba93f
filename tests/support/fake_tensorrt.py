"""A strict double of TensorRT's execution classes. Parsing and building stay the real library's.

Each call is checked against the real method's signature, and against the rules of NVIDIA's guide:
shapes within the profile, every address set, and the order that CUDA graphs need.
"""

import functools
import json
import math
import re

from tests.support.fake_stage import FakeStage

SCRATCH = 4096


def accepts(real_method, arguments):
    """Whether some overload in a pybind11 docstring takes these positional arguments."""
    pattern = rf"^(?:\d+\. )?{real_method.__name__}\(self: [\w.]+(.*)\) ->"
    for overload in re.findall(pattern, real_method.__doc__, re.MULTILINE):
        parameters = re.findall(r", \w+: ([\w. |]+?)( = .*?)?(?=, \w+: |$)", overload)
        required = sum(not default for _, default in parameters)
        if required <= len(arguments) <= len(parameters) and all(
            _is(argument, annotation)
            for argument, (annotation, _) in zip(arguments, parameters, strict=False)
        ):
            return True
    return False


def _is(argument, annotation):
    names = {name.rpartition(".")[2] for name in annotation.split(" | ")}
    aliases = {"int": "SupportsInt", "mmap": "Buffer buffer"}
    kind = type(argument).__name__
    return bool(names & {kind, *aliases.get(kind, "").split()})


def largest_sizes(shapes):
    if "tile_size" in shapes:
        any_size = shapes.get("any_size") or {}
        patches = any_size.get("max_patches", (shapes["tile_size"] // shapes["patch_size"]) ** 2)
        sizes = dict.fromkeys(("tokens", "kept", "keys"), patches + shapes["has_cls"])
        return sizes | {"tiles": shapes["max_batch"], "windows": any_size.get("max_windows")}
    limits = {"batch": "max_batch", "length": "max_length", "rows": "max_block"}
    limits |= dict.fromkeys(("fresh", "cached", "record"), "max_length")
    return {axis: shapes[key] for axis, key in limits.items()} | {
        "copies": 2,
        "sequences": 2 * shapes["max_batch"],
        "height": 2048,
        "width": 2048,
    }


class Double:
    """Has only the public names of the real class that shares its name."""

    def __init__(self, library):
        object.__setattr__(self, "_library", library)

    def _real(self, name):
        return getattr(getattr(self._library.signatures, type(self).__name__), name)

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            assert self._real(name).fset is not None
        object.__setattr__(self, name, value)

    def __getattribute__(self, name):
        value = object.__getattribute__(self, name)
        if name.startswith("_"):
            return value
        real = self._real(name)
        if not callable(value):
            return value

        @functools.wraps(value)
        def call(*arguments):
            assert accepts(real, arguments), f"{name}{arguments} is not in:\n{real.__doc__}"
            assert self._library.driver.depth, f"{name}: no CUDA context"
            return False if name in self._library.failing else value(*arguments)

        return call


class FakeTensorRt:
    """Stands in for the module. Engines are looked for under `root`, to find their graphs."""

    def __init__(self, real, driver, root, version=None, signatures=None):
        self.signatures = signatures or real
        self.real, self.driver, self.root = real, driver, root
        self.__version__ = version or real.__version__
        self.failing = set()  # methods that report failure
        self.corrupt = lambda stage, addresses: None  # runs after each stage

    def __getattr__(self, name):
        return getattr(self.real, name)

    def Runtime(self, logger):
        assert isinstance(logger, self.real.ILogger)
        return Runtime(self)


class Runtime(Double):
    def deserialize_cuda_engine(self, plan):
        for path in self._library.root.rglob("*.engine"):
            if path.read_bytes() == plan[:]:
                return ICudaEngine(self._library, path)
        return None


class ICudaEngine(Double):
    device_memory_size_v2 = SCRATCH

    def __init__(self, library, path):
        super().__init__(library)
        self._stage = FakeStage(library.driver, path.with_name(f"{path.name.split('.')[0]}.onnx"))
        self._shapes = json.loads(path.with_name("manifest.json").read_text())["shapes"]

    def create_runtime_config(self):
        return IRuntimeConfig(self._library)

    def create_execution_context(self, setting):
        strategy = setting._strategy if isinstance(setting, IRuntimeConfig) else setting
        return IExecutionContext(self._library, self, strategy)


class IRuntimeConfig(Double):
    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy


class IExecutionContext(Double):
    def __init__(self, library, engine, strategy):
        super().__init__(library)
        self._stage, self._limits = engine._stage, engine._shapes
        self._has_memory = strategy != library.real.ExecutionContextAllocationStrategy.USER_MANAGED
        self._addresses, self._shapes = {}, {}
        self._changes, self._warm, self._needed = 0, False, SCRATCH

    def set_device_memory(self, address, size):
        assert size >= self._needed
        self._library.driver.view(address, size)
        self._has_memory, self._scratch = True, (address, size)

    def update_device_memory_size_for_shapes(self):
        assert set(self._shapes) == set(self._stage.inputs)
        self._needed, self._has_memory = sum(map(math.prod, self._shapes.values())), False
        return self._needed

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        self._changes += 1
        return name in self._stage.inputs | self._stage.outputs

    def set_input_shape(self, name, shape):
        most = largest_sizes(self._limits)
        self._shapes[name], self._warm = shape, False
        self._changes += 1
        return all(
            1 <= size <= most[dim] if isinstance(dim, str) else size == dim
            for size, dim in zip(shape, self._stage.inputs[name].shape, strict=True)
        )

    def is_stream_capturable(self, stream):
        return True

    def execute_async_v3(self, stream):
        stage, driver, changes = self._stage, self._library.driver, self._changes
        if not self._has_memory or set(self._addresses) != {*stage.inputs, *stage.outputs}:
            return False
        if driver.capturing is not None and driver.spoils_captures:
            return False
        assert self._warm or driver.capturing is None, "captured before a plain run"
        assert driver.capturing is None or not stage.has_loop, "a loop cannot be captured"
        self._warm = True

        def run():
            assert changes == self._changes, "the context changed under its work or its graph"
            driver.view(*self._scratch)
            stage.run(self._addresses, self._shapes)
            self._library.corrupt(stage, self._addresses)

        driver.enqueue(stream, "stage", run)
        return True
