"""A double of ONNX Runtime's CUDA provider, on the fake driver."""

import inspect
from types import SimpleNamespace

import onnxruntime as real
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from tests.support.fake_stage import FakeStage

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def suits(real_method, *arguments, **options):
    inspect.signature(real_method).bind(None, *arguments, **options)


class FakeOnnxRuntime:
    def __init__(self, driver):
        self.driver = driver
        self.provider_starts = True
        self.error = None  # of a provider that loads, and then fails
        self.read_on_cpu = set()  # inputs of nodes that the provider lacks

    def __getattr__(self, name):
        return getattr(real, name)

    def get_available_providers(self):
        return [CUDA, CPU]

    def preload_dlls(self):
        inspect.signature(real.preload_dlls).bind()
        if not self.provider_starts:
            print("Failed to load a library")

    def InferenceSession(self, path, options, providers, enable_fallback=True):
        suits(real.InferenceSession.__init__, path, options, providers=providers)
        if providers == [CPU] or not self.provider_starts:  # the real one only warns, too
            return real.InferenceSession(path, options, providers=[CPU])
        ((name, settings),) = providers
        assert name == CUDA and all(isinstance(value, str) for value in settings.values())
        assert not enable_fallback
        if self.error:
            raise self.error
        if self.read_on_cpu and settings["enable_cuda_graph"] == "1":
            raise Fail("This session cannot use the graph capture feature")
        return Session(self.driver, path, settings, self.read_on_cpu)


class Session:
    def __init__(self, driver, path, settings, read_on_cpu):
        self.driver, self.stage, self.settings = driver, FakeStage(driver, path), settings
        assert not (self.stage.has_loop and settings["enable_cuda_graph"] == "1")
        self.graphs, self.read_on_cpu = {}, read_on_cpu

    def get_providers(self):
        return [CUDA, CPU]

    def io_binding(self):
        return Binding(self.stage, self.read_on_cpu)

    def get_inputs(self):
        return list(self.stage.inputs.values())

    def get_input_memory_infos(self):
        suits(real.InferenceSession.get_input_memory_infos)
        names = ("Cpu" if name in self.read_on_cpu else "Cuda" for name in self.stage.inputs)
        return [SimpleNamespace(name=name) for name in names]

    def run_with_iobinding(self, binding, options):
        suits(real.InferenceSession.run_with_iobinding, binding, options)
        assert self.driver.capturing is None, "a run cannot be captured from outside"
        graph = options.get_run_config_entry("gpu_graph_id")
        if graph != "-1" and self.settings["enable_cuda_graph"] == "1":
            binding = self.graphs.setdefault(graph, binding)  # a replay ignores new bindings
        copies = dict(binding.copies)
        self.driver.enqueue(
            int(self.settings["user_compute_stream"]),
            "stage" if graph == "-1" else "graph",
            lambda: self.stage.run(binding.addresses, binding.shapes, copies),
        )
        if options.get_run_config_entry("disable_synchronize_execution_providers") != "1":
            self.driver.log.append("wait")


class Binding:
    def __init__(self, stage, read_on_cpu):
        self.stage, self.addresses, self.shapes = stage, {}, {}
        self.read_on_cpu, self.copies = read_on_cpu, {}

    def bind_input(self, *arguments):
        self._bind(real.IOBinding.bind_input, self.stage.inputs, arguments)

    def bind_output(self, *arguments):
        self._bind(real.IOBinding.bind_output, self.stage.outputs, arguments)

    def _bind(self, method, ports, arguments):
        given = inspect.signature(method).bind(None, *arguments).arguments
        name = given["name"]
        assert name in ports and (given["device_type"], given["device_id"]) == ("cuda", 0)
        assert given["element_type"] is self.stage.type_of(name)
        self.addresses[name], self.shapes[name] = given["buffer_ptr"], tuple(given["shape"])
        if name in self.read_on_cpu:
            tensor = self.addresses[name], self.shapes[name], given["element_type"]
            self.copies[name] = self.stage.driver.view(*tensor).copy()
