"""A decoder's float file is put after a model's, so that no integer reaches into it."""

from kerf.targets.litert.integer.flatbuffer import File, Type


def spliced(content: bytes, decoder: bytes, places: tuple[int, ...]) -> File:
    """The decoder takes the model's inputs at these places, and then the model's outputs."""
    file, tail = File(content), File(decoder)
    model, (graph, *_), (own, *bodies) = file.model, file.model.subgraphs, tail.model.subgraphs
    given = [*(graph.inputs[place] for place in places), *graph.outputs]
    numbers = {-1: -1, **{old: len(graph.tensors) + old for old in range(len(own.tensors))}}
    for each in tail.model.subgraphs:
        for tensor in each.tensors:
            tensor.buffer += len(model.buffers)
        for operator in each.operators:
            operator.opcodeIndex += len(model.operatorCodes)
            options = vars(operator.builtinOptions) if operator.builtinOptions else {}
            for name in (name for name in options if name.endswith("SubgraphIndex")):
                options[name] += len(model.subgraphs) - 1
    model.buffers += tail.model.buffers
    model.operatorCodes += tail.model.operatorCodes
    model.subgraphs += bodies
    graph.tensors += own.tensors
    for taken, source in zip(own.inputs, given, strict=True):
        if own.tensors[taken].type == Type.FLOAT32 != graph.tensors[source].type:
            graph.operators.append(file.operator("DEQUANTIZE", [source], [numbers[taken]]))
        else:
            numbers[taken] = source
    for operator in own.operators:
        operator.inputs = [numbers[tensor] for tensor in operator.inputs]
        operator.outputs = [numbers[tensor] for tensor in operator.outputs]
    graph.operators += own.operators
    graph.outputs = [numbers[tensor] for tensor in own.outputs]
    model.signatureDefs[0].outputs = tail.model.signatureDefs[0].outputs
    for port in model.signatureDefs[0].outputs:
        port.tensorIndex = numbers[port.tensorIndex]
    for tensor in (graph.tensors[number] for number in graph.inputs):
        if tensor.shapeSignature is not None:  # A decoder takes one sample at a time.
            tensor.shapeSignature = [1, *tensor.shapeSignature[1:]]
    return file
