"""Measure an encoder's concentration curve on images, and make a bundle of its focus phase."""

import gc
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

import focus_passes as passes
from focus_calibration import choose_recipe
from focus_calibration.outputs import check_bundle_output, file_name
from focus_calibration.phase_pictures import draw_attention, draw_curve
from focus_calibration.phases import Phases, concentration, find_phases
from focus_export.opening import open_source
from focus_export.samples import images_in
from focus_export.sources import EncoderSource, refusing
from focus_export.staging import CPU_CHUNK, save_graph, with_windows
from focus_runtime import FocusError, ImageError
from focus_runtime.backends.sessions import cpu_session
from focus_runtime.backends.stages import image_feeds
from focus_runtime.bundle import Bundle, write_bundle
from focus_runtime.files import replacing
from focus_runtime.images import read_image
from focus_runtime.manifest import Recipe, Strategy
from focus_runtime.picture import assemble
from focus_runtime.preprocessing import prepare
from focus_runtime.selection import check_ratio
from focus_runtime.summaries import table

log = logging.getLogger(__name__)

MAX_IMAGES = 64
MAX_PIXELS = 640 * 640  # for an encoder of any size


@dataclass(frozen=True)
class Analysis:
    images: int
    concentration: list[float]  # by layer
    phases: Phases | None
    recipe: Recipe | None
    bundle: str | None  # the files that were written
    plot: str
    attention: str

    def __str__(self) -> str:
        rows: dict[str, object] = {
            "images": self.images,
            "1000 x R": " ".join(f"{1000 * value:.1f}" for value in self.concentration),
        }
        for name, layers in vars(self.phases).items() if self.phases else ():
            rows[name.replace("_", " ")] = "{}-{}".format(*layers) if layers else "none"
        rows |= {"plot": self.plot, "attention": self.attention}
        verdict = (
            f"Wrote {self.bundle}. Export with it as --bundle."
            if self.bundle
            else "There is no clear focus phase, so no bundle was written. To mask all the same, "
            "export with --source-layers and --focus-layers."
        )
        return f"{table(rows)}\n{verdict}"


class _Tapped:
    """The encoder with every layer tapped, on one tile of each image."""

    def __init__(self, source: EncoderSource, max_pixels: int | None, scratch: Path) -> None:
        geometry = source.geometry
        processor = source.image_processor(
            1, max_pixels or (MAX_PIXELS if geometry.window else None)
        )
        self._preprocessing = source.preprocessing(processor)
        log.info("Loading and tracing the vision encoder of %s", source.model)
        loaded = source.load()
        self.source = loaded.source
        with refusing(source.model):
            graph = loaded.graph(processor)
            self._shapes = source.shapes(graph, self._preprocessing)
            passes.tap_attention(graph, with_windows(graph, geometry)[0], has_cls=geometry.has_cls)
            del graph.graph.outputs[0]  # the embeddings
            passes.lower_opset(graph)
            passes.loop_over_queries(graph, CPU_CHUNK)
        save_graph(graph, scratch / "tapped.onnx")
        del graph, loaded
        gc.collect()
        self._session = cpu_session(scratch / "tapped.onnx")

    def attention(self, image: Image.Image) -> tuple[np.ndarray, Image.Image]:
        """`[layers, heads, rows, columns]`, and the picture that the encoder saw."""
        shapes = self._shapes
        tiles = prepare(image, self._preprocessing, shapes.square_size)
        (shares,) = self._session.run(None, image_feeds(shapes, tiles))
        seen = assemble(tiles.pixels.reshape(-1, *tiles.pixels.shape[-3:]), tiles.grid)
        patches = shares[0, ..., shapes.has_cls + shapes.registers :]
        rows = len(seen) // shapes.patch_size
        return patches.reshape(*patches.shape[:2], rows, -1), Image.fromarray(seen)


def analyze(
    family: str,
    images: Path,
    out: Path | None = None,
    *,
    model: str | None = None,
    show: Path | None = None,
    strategy: Strategy | None = None,
    ratio: float | None = None,
    max_images: int | None = None,
    max_pixels: int | None = None,
    **options: str | None,
) -> Analysis:
    """`show` is the image for the attention maps. `options` are those of `open_source`."""
    out = out or Path(f"{family}.bundle")
    check_ratio(ratio or 0)
    paths, shown = images_in(images, max_images or MAX_IMAGES), read_image(show) if show else None
    source = open_source(family, model, None, **options)
    check_bundle_output(out)
    curves = []
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".analyze.") as scratch:
        encoder = _Tapped(source, max_pixels, Path(scratch))
        example = encoder.attention(shown) if shown else None
        for path in tqdm(paths, "Measuring", unit="image", mininterval=2):
            try:
                maps, seen = encoder.attention(read_image(path))
            except ImageError as error:
                log.warning("Skipping %s. %s", path, error)
                continue
            example = example or (maps, seen)
            curves.append(concentration(maps.reshape(*maps.shape[:2], -1)))
    if not curves or not example:
        raise FocusError(f"None of the images in {images} can be read.")
    curve = np.mean(curves, axis=0)
    if not np.isfinite(curve).all():
        raise FocusError(f"The attention of {source.model} is not finite. Check its weights.")

    phases, recipe = find_phases(curve), None
    plot, attention = (out.with_name(f"{out.name}.{kind}.png") for kind in ("curve", "attention"))
    for path, picture in (
        (plot, draw_curve(curve, phases)),
        (attention, draw_attention(example[1], example[0].mean(axis=1), phases)),
    ):
        with replacing(path) as partial:
            picture.save(partial, "PNG")
    if phases:
        recipe = choose_recipe(
            family,
            source.geometry.depth,
            source.geometry.live_depth,
            source_layers=phases.source_layers,
            focus_layers=phases.focus,
            strategy=strategy,
            ratio=ratio,
        )
        bundle = Bundle(
            family=family,
            source=encoder.source,
            data={"recipe": "analyzed", "folder": file_name(images), "images": len(curves)},
            recipe=recipe,
            concentration=tuple(curve.tolist()),
        )
        write_bundle(out, bundle)
    written = str(out) if recipe else None
    return Analysis(len(curves), curve.tolist(), phases, recipe, written, str(plot), str(attention))
