"""Cut an encoder in two, so that selection can run in between.

stage 1:  pixels -> features, importance        stage 2:  features, the mask -> the rest
"""

import onnx_ir as ir

from focus_passes.editing import PassError, finish, named


def split_stages(model: ir.Model) -> tuple[ir.Model, ir.Model]:
    """Requires both taps, and that only `features` crosses the cut. The stages share weights."""
    graph = model.graph
    pixels = named("split_stages", graph.inputs, "pixels")
    features = named("split_stages", graph.outputs, "features")
    importance = named("split_stages", graph.outputs, "importance")
    masks = [value for value in graph.inputs if value is not pixels]
    results = [value for value in graph.outputs if value not in (features, importance)]

    def stage(inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Model:
        try:
            part = ir.convenience.extract(graph, inputs, outputs)
        except ValueError as error:
            raise PassError(
                "split_stages", f"the focus layers must come after the source layers ({error})"
            ) from error
        part_model = ir.Model(part, ir_version=model.ir_version, producer_name="focus-export")
        finish(part_model)
        return part_model

    return stage([pixels], [features, importance]), stage([features, *masks], results)
