"""Build TensorRT engines from an engine folder's graphs, and add them to the folder."""

import hashlib
import logging
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from focus_runtime.backends.base import precision_as_written
from focus_runtime.backends.stages import profile as encoder_profile
from focus_runtime.backends.tensorrt import load_build
from focus_runtime.cuda.device import Device, Gpu, find_gpu
from focus_runtime.decoding.tensors import profile as decoder_profile
from focus_runtime.errors import FocusError, UnavailableError
from focus_runtime.files import replacing
from focus_runtime.folder import Folder, leftovers, open_folder, record, write_manifest
from focus_runtime.manifest import Build, DecoderManifest, EncoderManifest, Manifest, read_manifest
from focus_runtime.tensorrt_library import Library, find_libraries

log = logging.getLogger(__name__)


def find_builder() -> tuple[Library, Gpu | None]:
    """The library to build with, and this machine's GPU if it has one."""
    try:
        gpu = find_gpu()
    except UnavailableError as no_gpu:
        try:
            return find_libraries(None)[0], None
        except UnavailableError as error:
            raise UnavailableError(f"{error} To build on a GPU instead: {no_gpu}") from error
    return find_libraries(gpu)[0], gpu


def build_engines(path: str | os.PathLike[str]) -> Build:
    """Build for this machine's GPU, replacing only an earlier build for the same one.

    The manifest changes last, once the engines are written and, on a GPU, have passed the probe.
    """
    folder = open_folder(path)
    earlier = folder.manifest
    library, gpu = find_builder()
    if not os.access(folder.path, os.W_OK):
        raise FocusError(f"{folder.path} is read-only. Build in a copy that can be written.")
    names: list[str] = []
    files = dict(earlier.files)
    try:
        with Device().current() if gpu else nullcontext():
            for graph in earlier.graphs:
                log.info("Building %s with %s", graph, library)
                plan = build_graph(library, gpu, folder.path / graph, earlier)
                names.append(_write_engine(folder.path / graph, library, gpu, plan))
                files[names[-1]] = record(folder.path / names[-1])
                del plan
        build = Build(library.name, library.version, str(gpu) if gpu else None, tuple(names))
        others = [b for b in earlier.builds if (b.library, b.gpu) != (build.library, build.gpu)]
        in_use = {name for kept in (build, *others) for name in kept.stages}
        outdated = {name for old in earlier.builds for name in old.stages} - in_use
        files = {name: file for name, file in files.items() if name not in outdated}
        manifest = replace(earlier, builds=(build, *others), files=files)
        if gpu:
            load_build(Folder(folder.path, manifest), library, build)
        if read_manifest(folder.path) != earlier:
            raise FocusError(f"{folder.path} was exported or built again meanwhile. Build again.")
        write_manifest(folder.path, manifest)
    except BaseException:
        _remove(folder.path, set(names) - set(read_manifest(folder.path).files))
        raise
    _remove(folder.path, outdated | leftovers(folder.path, manifest))
    return build


def build_graph(library: Library, gpu: Gpu | None, path: Path, manifest: Manifest) -> Any:
    trt = library.module
    builder = trt.Builder(library.logger)
    # Precision is written in the graph. TensorRT 10 needs this flag to respect that.
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse_from_file(str(path)):  # from a file, or external weights are not found
        errors = "; ".join(str(parser.get_error(n)) for n in range(parser.num_errors))
        raise FocusError(f"{library} cannot parse {path}: {errors}")

    config = builder.create_builder_config()
    # What is fp32 in a decoder's graphs, such as the image tokenizer, is meant to be.
    if precision_as_written(manifest) == "fp32" or isinstance(manifest, DecoderManifest):
        config.clear_flag(trt.BuilderFlag.TF32)
    # Or RTX may allocate as it runs, which a CUDA graph cannot capture.
    if library.is_rtx and isinstance(manifest, EncoderManifest) and not manifest.shapes.any_size:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    if library.is_rtx and gpu:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(
            getattr(trt.ComputeCapability, f"SM{gpu.capability}"), 0
        ):
            raise FocusError(f"{library} cannot build for {gpu}.")

    if isinstance(manifest, DecoderManifest):
        limits = decoder_profile(manifest, path.name)
    else:
        limits = encoder_profile(manifest, path.name)
    profile = builder.create_optimization_profile()
    for name in limits[0]:
        profile.set_shape(name, *(shapes[name] for shapes in limits))
    config.add_optimization_profile(profile)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise FocusError(
            f"{library} failed to build {path}; its own message is above. If memory ran out, "
            "export with a smaller --max-batch or --max-pixels."
        )
    return plan


def _write_engine(graph: Path, library: Library, gpu: Gpu | None, plan: Any) -> str:
    """The name includes a digest, so a rebuild never overwrites a file that the manifest lists."""
    digest = hashlib.sha256(plan).hexdigest()[:8]
    target = f"sm{gpu.capability}" if gpu else "portable"
    version = library.version.partition("+")[0]
    name = f"{graph.stem}.{library.name}-{version}.{target}.{digest}.engine"
    with replacing(graph.with_name(name)) as partial:
        partial.write_bytes(plan)
    return name


def _remove(folder: Path, names: set[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
