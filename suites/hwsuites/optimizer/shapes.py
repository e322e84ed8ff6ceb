"""The parameter shapes of real models, in the order in which the models register them."""

import math

from hwbench.planning.protocol import Case
from hwoptim.rules import may_be_stacked

Shape = tuple[int, ...]
# A model is known here only by its shapes.
_LONGEST_KERNEL = 15


def _linear(inputs: int, outputs: int) -> list[Shape]:
    return [(outputs, inputs), (outputs,)]


def _norm(width: int) -> list[Shape]:
    return [(width,), (width,)]


def _gru(inputs: int, hidden: int) -> list[Shape]:
    return [(3 * hidden, inputs), (3 * hidden, hidden), (3 * hidden,), (3 * hidden,)]


def _feed_forward(width: int) -> list[Shape]:
    return _linear(width, 4 * width) + _linear(4 * width, width)


def _gpt2() -> list[Shape]:
    """The output layer is tied to the embedding."""
    attention = _linear(768, 3 * 768) + _linear(768, 768)
    block = _norm(768) + attention + _norm(768) + _feed_forward(768)
    return [(50257, 768), (1024, 768), *(block * 12), *_norm(768)]


def _bert_base() -> list[Shape]:
    layer = _linear(768, 768) * 4 + _norm(768) + _feed_forward(768) + _norm(768)
    return [(30522, 768), (512, 768), (2, 768), *_norm(768), *(layer * 12), *_linear(768, 768)]


def _resnet50() -> list[Shape]:
    def convolution(inputs: int, outputs: int, size: int) -> list[Shape]:
        return [(outputs, inputs, size, size), *_norm(outputs)]

    shapes, channels = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(channels, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            if block == 0:
                shapes += convolution(channels, 4 * width, 1)
            channels = 4 * width
    return shapes + _linear(channels, 1000)


def _gru_nmt() -> list[Shape]:
    """Nematus's layout: a bidirectional encoder, and two decoder GRUs around an attention."""
    vocabulary, embedding, hidden, context = 30_000, 512, 1024, 2048
    encoder = [(vocabulary, embedding), *(_gru(embedding, hidden) * 2)]
    attention = [(context, hidden), *_linear(context, context), *_linear(context, 1)]
    decoder = [(vocabulary, embedding), *_linear(context, hidden), *_gru(embedding, hidden)]
    readout = [s for inputs in (hidden, embedding, context) for s in _linear(inputs, embedding)]
    output = _linear(embedding, vocabulary)
    return [*encoder, *decoder, *attention, *_gru(context, hidden), *readout, *output]


def _llama_7b() -> list[Shape]:
    width, inner, vocabulary = 4096, 11008, 32000
    layer: list[Shape] = [(width, width)] * 4
    layer += [(inner, width), (inner, width), (width, inner), (width,), (width,)]
    return [(vocabulary, width), *(layer * 32), (width,), (vocabulary, width)]


# One flat tensor, from 1024 elements to 2^30 in steps of four.
SWEEP: dict[str, list[Shape]] = {
    f"flat-{2 ** (power % 10)}{'kmg'[power // 10 - 1]}": [(2**power,)] for power in range(10, 31, 2)
}

# For Muon: those of the blocks, which are all that it steps.
_BLOCK = [
    shape for shape in _linear(768, 3 * 768) + _linear(768, 768) + _feed_forward(768) if shape[1:]
]
MATRICES: dict[str, list[Shape]] = {
    "gpt2-matrices": _BLOCK * 12,
    "gpt2-block-matrices": _BLOCK,
    "small-matrices": [(64, 64)] * 200,
}

SHAPES: dict[str, list[Shape]] = {
    "gpt2": _gpt2(),
    "bert-base": _bert_base(),
    "resnet50": _resnet50(),
    "gru-nmt": _gru_nmt(),
    "llama-7b": _llama_7b(),
    "many-small": [(1024,)] * 1000,
    **SWEEP,
    "half-of-many": [(1024,)] * 1000,
    **MATRICES,
}
SHAPES_IF_OMITTED = ("gpt2", "bert-base", "resnet50", "gru-nmt", "llama-7b", "many-small", *SWEEP)
_SIZES = {name: list(map(math.prod, shapes)) for name, shapes in SHAPES.items()}
# As in a mixture of experts: this many tensors, drawn anew at each step, get no gradient.
IDLE_TENSORS = {"half-of-many": 500}


def shapes_of(case: Case) -> list[Shape]:
    return SHAPES.get(case["shapes"]) or list(map(tuple, case.inputs.models[case["shapes"]]))


def matrices_of(case: Case) -> list[Shape]:
    """Each of a stack, such as of experts, by itself. What is left of more dimensions convolves."""
    matrices: list[Shape] = []
    for shape in (shape for shape in shapes_of(case) if len(shape) > 1 and all(shape)):
        is_stack = may_be_stacked(shape) and shape[-1] > _LONGEST_KERNEL
        matrices += [shape[-2:]] * math.prod(shape[:-2]) if is_stack else [shape]
    return matrices


def newton_schulz_flops(shape: Shape) -> int:
    """Of torch's five rounds of three products, each in full."""
    short, long = sorted((shape[0], math.prod(shape[1:])))
    return 5 * 2 * short * short * (2 * long + short)


def sizes_of(case: Case) -> list[int]:
    return _SIZES.get(case["shapes"]) or list(map(math.prod, shapes_of(case)))
