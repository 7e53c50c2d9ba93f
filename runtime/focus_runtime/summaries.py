"""Engine folders and bundles, for people to read."""

from collections.abc import Mapping

from focus_runtime.bundle import Bundle
from focus_runtime.manifest import (
    BUNDLE,
    DecoderManifest,
    EncoderManifest,
    Manifest,
    Recipe,
    Source,
)
from focus_runtime.masking import Masking

HEADS_SHOWN = 8

Rows = dict[str, object]


def table(rows: Mapping[str, object]) -> str:
    width = max(14, *map(len, rows))
    return "\n".join(f"{name:{width}} {value}" for name, value in rows.items())


def folder_summary(manifest: Manifest) -> str:
    size = sum(file.size for file in manifest.files.values())
    return table(
        {
            "family": manifest.family,
            "source": _source(manifest.source),
            "target": f"{manifest.target}, precision {manifest.precision}",
            **({"quantization": manifest.quantization} if manifest.quantization else {}),
            **(_encoder(manifest) if isinstance(manifest, EncoderManifest) else _decoder(manifest)),
            "engines": "; ".join(map(str, manifest.builds)) or "none",
            "files": f"{len(manifest.files)}, {size / 1e6:.1f} MB, checksums match",
        }
    )


def bundle_summary(bundle: Bundle) -> str:
    rows: Rows = {
        "family": bundle.family,
        "source": _source(bundle.source),
        "fingerprint": bundle.source.fingerprint[:16],
        "data": ", ".join(f"{name} {value}" for name, value in bundle.data.items()),
    }
    if bundle.recipe:
        rows |= _recipe(bundle.recipe)
    if bundle.uvc:
        rows["strength"] = bundle.uvc.strength
        for scale in bundle.uvc.scales:
            best = ", ".join(f"{head.layer}.{head.head}" for head in scale.heads[:HEADS_SHOWN])
            last = scale.heads[-1]
            rows[scale.name] = (
                f"{len(scale.heads)} heads from {scale.pairs} pairs, AUC {scale.best_auc:.3f} to "
                f"{scale.auc[last.layer][last.head]:.3f}"
                + ("" if scale.separates else ", which luck alone may give")
            )
            rows[f"best {scale.name}"] = f"{best} (layer.head)"
    return table(rows)


def _source(source: Source) -> str:
    return source.model + (f" at {source.revision}" if source.revision else "")


def _recipe(recipe: Recipe) -> Rows:
    return {
        "source layers": "{}-{}".format(*recipe.source_layers),
        "focus layers": "{}-{}".format(*recipe.focus_layers),
        "strategy": recipe.strategy,
        "ratio": recipe.ratio,
    }


def _encoder(manifest: EncoderManifest) -> Rows:
    shapes, ratio = manifest.shapes, manifest.recipe.ratio
    if shapes.any_size:
        return _recipe(manifest.recipe) | {
            "images": f"any size, scaled to at most {manifest.max_pixels} pixels",
            "embeddings": f"{shapes.output_width} wide, one for each {shapes.tile_size} px square",
        }
    kept = Masking(manifest.recipe.strategy, ratio).count(shapes.tokens)
    return _recipe(manifest.recipe) | {
        "ratio": f"{ratio}: selects {kept} of {shapes.tokens} tokens a tile",
        "tiles": f"{shapes.tile_size} px, up to {manifest.most_tiles} an image",
        "max batch": f"{shapes.max_batch} tiles",
        "embeddings": f"{shapes.output_tokens} x {shapes.output_width} a tile",
    }


def _decoder(manifest: DecoderManifest) -> Rows:
    shapes, image = manifest.shapes, manifest.image_tokenizer
    return {
        "decoder": f"{shapes.layers} layers of {shapes.heads} heads, {shapes.vocabulary} tokens",
        "limits": f"{shapes.max_length} tokens, blocks of {shapes.max_block}",
        "max batch": f"{shapes.max_batch} sequences",
        "text": "has a tokenizer" if manifest.layout else "no tokenizer: serves `unmask` only",
        "images": f"up to {image.most_codes} codes, by {_source(image.source)}"
        if image
        else "none",
        "bundle": BUNDLE if BUNDLE in manifest.files else "none: uncalibrated without --bundle",
    }
