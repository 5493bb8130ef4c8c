"""Small models that are awkward to compile load in the memory of a small board."""

from collections.abc import Iterator

from benchmarks.goals import Row, Setup
from benchmarks.memory import peak_megabytes
from synthetic import relayouts
from synthetic.nets import Net

_ALLOWED_MEGABYTES = 400
_RANDOM_MODELS = 20  # as many as the tests run


def _deep_layer() -> bytes:
    net = Net(0, "float32")
    return net.build(net.conv(net.input((1, 7, 7, 2048)), 96))


def measure(setup: Setup) -> Iterator[Row]:
    def row(name: str, models: list[bytes], *options: str) -> Row:
        arguments = ("--simulate", "policy:all", "fp16:1", *options)
        peak = max(peak_megabytes(setup.saved("loading", model), *arguments) for model in models)
        return Row(f"Peak memory: {name}", peak, "allowed", _ALLOWED_MEGABYTES, "MB", 1)

    for name, build in relayouts.MODELS.items():
        yield row(name, [build()])
    random_models = [relayouts.flatten_and_transpose(seed) for seed in range(_RANDOM_MODELS)]
    yield row(f"the worst of {_RANDOM_MODELS} random transposes beside flattens", random_models)
    yield row("3×3 over 2048 channels, on three cores", [_deep_layer()], "target:rknpu", "cores:0,1,2")
