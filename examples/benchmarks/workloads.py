"""The parameter shapes of the models whose optimizer step is timed."""

from typing import NamedTuple

Shapes = list[tuple[int, ...]]


class Workload(NamedTuple):
    shapes: Shapes
    block: int  # every optimizer's largest block side; it divides the sizes where it can, as DASH needs


def _list_gpt2_shapes(layers: int, width: int = 768) -> Shapes:
    """The transformer layers. Embeddings go to AdamW in practice, so they are left out."""
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    vectors = [(size,) for size, _ in matrices] + [(width,)] * 4
    return [*matrices, *vectors] * layers


def list_llama_shapes(width: int, hidden: int, layers: int) -> Shapes:
    attention = [(width, width), (width // 2, width), (width, width)]  # keys and values as one matrix
    return [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)] * layers


def _list_resnet50_shapes() -> Shapes:
    convolutions: Shapes = [(64, 3, 7, 7)]
    channels = 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, channels, 1, 1))
        for _ in range(count):
            convolutions += [(width, channels, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            channels = 4 * width
    return [*convolutions, *((shape[0],) for shape in convolutions * 2), (1000, 2048), (1000,)]


def create_small_workload(count: int) -> Workload:
    shapes: Shapes = [(64, 64), (64,)]
    return Workload(shapes * (count // 2), 64)


WORKLOADS = {
    "gpt2-2-layers": Workload(_list_gpt2_shapes(2), 768),
    "gpt2-small": Workload(_list_gpt2_shapes(12), 768),
    "llama-1b": Workload(list_llama_shapes(width=2048, hidden=8192, layers=16), 1024),
    "resnet50": Workload(_list_resnet50_shapes(), 1024),
    "1000-small": create_small_workload(1000),
}
DEFAULT_WORKLOADS = {
    "cpu": ("gpt2-2-layers", "resnet50", "1000-small"),
    "cuda": ("gpt2-small", "1000-small", "resnet50", "llama-1b"),
}
