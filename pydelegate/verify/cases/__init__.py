"""The test cases of the compiler's strategies: small graphs that `doctor` checks on a board."""

from typing import NamedTuple

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.graph import Activation, Graph
from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.verify.cases import graphs
from pydelegate.verify.cases.builder import SCALE, GraphBuilder


class Case(NamedTuple):
    """A small graph whose program uses a strategy."""

    name: str
    dtype: str
    build: graphs.Build
    cores: int = 1  # to compile it for, where the kernel can start so many together
    without: frozenset[str] = frozenset()  # strategies to turn off, for one that serves only in their place

    def graph(self) -> Graph:
        builder = GraphBuilder(self.dtype)
        return builder.graph(self.build(builder))


# Each of these tests two strategies.
_CONVERSIONS = Case("to float16 and back", "int8", graphs.to_float16_and_back)
_SCORES = Case("product with a transposed matrix", "int8", graphs.matrix_product((2, 20, 40), (2, 36, 40), True))
_ROW_TILES = Case("convolution split by rows", "uint8", graphs.convolution((1, 120, 120, 32), 16))

CASES_BY_STRATEGY: dict[str, tuple[Case, ...]] = {
    "convolution": (
        Case("convolution 1x1", "uint8", graphs.convolution(size=1)),
        Case("convolution 3x3, odd channels", "uint8", graphs.convolution((1, 9, 9, 24), 33, stride=2)),
    ),
    "depthwise": (Case("depthwise", "uint8", graphs.depthwise()),),
    "float16-convolution": (
        Case("float16 convolution", "float32", graphs.convolution(fused_activation_function=Activation.RELU6)),
        Case("float16 depthwise", "float32", graphs.depthwise()),
    ),
    "transposed-stride": (
        Case("transpose convolution", "int8", graphs.transposed(2, 3)),
        Case("transpose convolution by 4", "int8", graphs.transposed(4, 5)),
        Case("transpose convolution by 8", "int8", graphs.transposed(8, 7)),
    ),
    "image-blocks": (
        Case("large RGB input at stride 2", "uint8", graphs.convolution((1, 256, 256, 3), 16, stride=2)),
        Case("float16 RGB input of odd size at stride 2", "float32", graphs.convolution((1, 99, 99, 3), 16, stride=2)),
    ),
    "row-tiles": (_ROW_TILES,),
    "kept-weights": (_ROW_TILES,),
    "streamed-weights": (Case("convolution with streamed weights", "uint8", graphs.convolution((1, 7, 7, 160), 320)),),
    "float16-arithmetic": (
        Case("float16 add", "float32", graphs.binary("ADD")),
        Case("float16 multiply", "float32", graphs.binary("MUL")),
        Case("float16 maximum", "float32", graphs.binary("MAXIMUM")),
        Case("float16 minimum", "float32", graphs.binary("MINIMUM")),
        Case("float16 sum of three", "float32", graphs.sum_of_three),
        Case("float16 subtract a constant", "float32", graphs.binary("SUB", (32,), constant=True)),
    ),
    "division": (Case("float16 divide", "float32", graphs.of_positive("DIV", numerator=True)),),
    "mix": (
        Case("sum of channels", "float32", graphs.sum_of_channels),
        Case("mean of channels", "int8", graphs.unary("MEAN", (1, 6, 6, 1), [3], source=(1, 6, 6, 20), keep_dims=True)),
    ),
    "rows-side-by-side": (
        Case(
            "softmax of short rows",
            "int8",
            graphs.unary("SOFTMAX", (2048, 16), source=(2048, 16), scale=1 / 256, zero=-128, beta=2.0),
        ),
    ),
    "float16-table": (
        Case("float16 logistic", "float32", graphs.unary("LOGISTIC")),
        Case("float16 tanh", "float32", graphs.unary("TANH")),
        Case("float16 GELU", "float32", graphs.unary("GELU")),
    ),
    "patches": (Case("patches of 14x14", "int8", graphs.convolution((1, 28, 42, 3), size=14, stride=14)),),
    "row-pairs": (
        Case("thin convolution in pairs of rows", "uint8", graphs.convolution((1, 48, 48, 16), 16)),
        Case("thin input, every other row", "int8", graphs.convolution((1, 48, 48, 16), 64, spread=3)),
        Case("float16 convolution in pairs of rows", "float32", graphs.convolution((1, 48, 48, 8), 8)),
    ),
    "row-bands": (
        Case("depthwise in bands of rows", "int8", graphs.depthwise((1, 48, 48, 32), spread=3)),
        Case("thin convolution with fused add, in bands", "uint8", graphs.convolution_and_add((1, 48, 48, 16), 3)),
    ),
    "stacked-batch": (Case("convolution of a batch", "int8", graphs.convolution((8, 5, 5, 16), 16)),),
    "fully-connected": (
        Case("fully connected", "int8", graphs.fully_connected(1, 96)),
        Case("fully connected, of a map", "int8", graphs.fully_connected(1, 3, 5, 20)),
        Case("fully connected, of a long row", "int8", graphs.fully_connected(1, 1, 37, 20)),
        Case("float16 fully connected", "float32", graphs.fully_connected(1, 96)),
    ),
    "extreme": tuple(
        Case(op.lower(), "int8", graphs.binary(op, scale=SCALE, other_scale=SCALE)) for op in ("MAXIMUM", "MINIMUM")
    ),
    "average": (
        Case(
            "mean",
            "int8",
            graphs.unary("MEAN", (1, 1, 1, 32), [1, 2], source=(1, 7, 7, 32), scale=0.01, keep_dims=True),
        ),
        Case("average pool", "int8", graphs.pool("AVERAGE_POOL_2D", 3, 1)),
        Case("float16 average pool", "float32", graphs.pool("AVERAGE_POOL_2D", 2, 2)),
    ),
    "pool": (
        Case("max pool 2x2", "int8", graphs.pool("MAX_POOL_2D", 2, 2)),
        Case("float16 max pool", "float32", graphs.pool("MAX_POOL_2D", 3, 2)),
        Case("max pool 3x3, padded", "int8", graphs.pool("MAX_POOL_2D", 3, 1)),
    ),
    "per-channel-scales": (Case("per-channel convolution", "int8", graphs.convolution(spread=3)),),
    "fused-clamp": (
        Case(
            "per-channel depthwise with ReLU6",
            "int8",
            graphs.depthwise(spread=3, fused_activation_function=Activation.RELU6),
        ),
    ),
    "dilation": (Case("dilated convolution", "int8", graphs.convolution(dilation=2)),),
    "packed-image": (
        Case("packed RGB input", "uint8", graphs.convolution((1, 32, 32, 3), stride=2)),
        Case("packed RGB input, odd width", "uint8", graphs.convolution((1, 21, 21, 3))),
        Case("packed grey input", "int8", graphs.convolution((1, 32, 32, 1))),
    ),
    "column-tiles": (Case("convolution split by columns", "int8", graphs.convolution((1, 3, 2100, 64), 16)),),
    "kernel-tiles": (
        Case("convolution split by kernels", "int8", graphs.convolution((1, 4, 4, 1408))),
        Case("convolution with many kernels", "int8", graphs.convolution((1, 2, 2, 16), 4128, 1)),
    ),
    "copy": (
        Case(
            "mirror pad", "int8", graphs.unary("MIRROR_PAD", (1, 13, 12, 32), [[0, 0], [1, 2], [1, 1], [0, 0]], mode=1)
        ),
        Case("tile", "int8", graphs.unary("TILE", (1, 20, 30, 32), [1, 2, 3, 1])),
        Case("concatenate rows", "int8", graphs.concatenation(1, 3, 7)),
        Case("slice", "int8", graphs.inside("SLICE", (4, 5, 16), [0, 1, 2, 16], [1, 4, 5, 16], source=(10, 10, 32))),
    ),
    "rescale": (
        Case("quantize", "int8", graphs.unary("QUANTIZE", scale=0.05, zero=9)),
        Case("ReLU", "int8", graphs.unary("RELU", scale=0.025, zero=-100)),
    ),
    "fill": (Case("pad", "int8", graphs.unary("PAD", (1, 13, 12, 32), [[0, 0], [1, 2], [1, 1], [0, 0]])),),
    "mask": (
        Case(
            "float16 transpose of odd sizes",
            "float32",
            graphs.inside("TRANSPOSE", (2, 13, 11), [0, 1, 3, 2], source=(2, 11, 13)),
        ),
    ),
    "select": (
        Case("concatenate odd channels", "int8", graphs.concatenation(3, 5, 20)),
        Case(
            "gather channels",
            "int8",
            graphs.unary("GATHER", (1, 10, 10, 16), [7 * n % 32 for n in range(16)], axis=3, batch_dims=0),
        ),
    ),
    "broadcast": (
        Case("multiply with broadcast", "int8", graphs.binary("MUL", (1, 1, 1, 32), 0.1)),
        Case("add a constant", "int8", graphs.binary("ADD", (32,), constant=True)),
    ),
    "gather": (
        Case("rows to columns", "int8", graphs.inside("TRANSPOSE", (12, 10, 16), [0, 2, 1, 3], source=(10, 12, 16))),
    ),
    "block-transpose": (
        Case("transpose", "int8", graphs.inside("TRANSPOSE", (1, 52, 40), [0, 1, 3, 2], source=(1, 40, 52))),
        Case("float16 transpose", "float32", graphs.inside("TRANSPOSE", (1, 16, 64), [0, 1, 3, 2], source=(1, 64, 16))),
    ),
    "widening": (_CONVERSIONS,),
    "narrowing": (_CONVERSIONS,),
    "inverse-root": (
        Case("float16 inverse root", "float32", graphs.of_positive("RSQRT")),
        Case("float16 power", "float32", graphs.power(-1.75)),
        Case("float16 root", "float32", graphs.of_positive("SQRT")),
    ),
    "fused-table": (Case("convolution with fused hard-swish", "int8", graphs.convolution_and_hard_swish),),
    "silu": (Case("SiLU", "int8", graphs.silu),),
    "spread-by-copy": (Case("transpose convolution by 3", "int8", graphs.transposed(3, 3)),),
    "pad-by-copy": (Case("convolution padded by 16", "int8", graphs.convolution((1, 18, 18, 16), dilation=16)),),
    "rows-as-channels": (Case("convolution 7x7, deep", "int8", graphs.convolution((1, 7, 7, 224), 16, 7)),),
    "groups": (Case("grouped convolution", "int8", graphs.grouped_convolution),),
    "depth-multiplier": (Case("depth multiplier", "int8", graphs.depthwise(multiplier=2)),),
    "computed-weights": (
        _SCORES,
        Case("product of matrices", "int8", graphs.matrix_product((2, 20, 36), (2, 36, 32), False)),
        Case("float16 product of matrices", "float32", graphs.matrix_product((2, 20, 21), (2, 21, 12), False)),
    ),
    "add": (
        Case("add", "int8", graphs.binary("ADD")),
        Case("subtract", "int8", graphs.binary("SUB")),
    ),
    "add-by-convolution": (Case("add as a convolution", "int8", graphs.binary("ADD"), without=frozenset({"add"})),),
    "multiply": (Case("multiply", "int8", graphs.binary("MUL", scale=0.1)),),
    "saturation": (Case("int16 sums that saturate", "int16", graphs.saturating_sums),),
    "slopes": (
        Case("leaky ReLU", "int8", graphs.unary("LEAKY_RELU", alpha=0.1)),
        Case("PReLU", "int8", graphs.prelu),
        Case("float16 PReLU", "float32", graphs.prelu),
    ),
    "table": (
        Case("logistic", "int8", graphs.unary("LOGISTIC", scale=1 / 256, zero=-128)),
        Case("tanh", "int8", graphs.unary("TANH", scale=1 / 128, zero=0)),
    ),
    "norm": (
        Case("layer norm", "int8", graphs.layer_norm),
        Case("float16 layer norm", "float32", graphs.layer_norm),
    ),
    "l2-norm": (Case("L2 norm", "int8", graphs.unary("L2_NORMALIZATION", scale=1 / 128, zero=0)),),
    "chained-pools": (Case("max pool 9x9", "int8", graphs.pool("MAX_POOL_2D", 9, 1)),),
    "pool-strips": (Case("wide max pool", "int8", graphs.pool("MAX_POOL_2D", 3, 2, width=140)),),
    "halving": (
        Case("maximum over rows", "int8", graphs.unary("REDUCE_MAX", (1, 10, 32), [1], source=(1, 3, 10, 32))),
    ),
    "repeating-copies": (Case("nearest resize by 3", "int8", graphs.resize("RESIZE_NEAREST_NEIGHBOR", 30)),),
    "unpooling": (Case("nearest resize by 2", "int8", graphs.resize("RESIZE_NEAREST_NEIGHBOR", 20)),),
    "interleaved-pixels": (
        Case("bilinear resize", "int8", graphs.resize("RESIZE_BILINEAR", 20, half_pixel_centers=True)),
    ),
    "clamp": (
        Case("ReLU6", "int8", graphs.unary("RELU6", scale=0.03, zero=-100)),
        Case("ReLU from 0 to 1", "int8", graphs.unary("RELU_0_TO_1", source_scale=0.01, scale=0.005, zero=-100)),
        Case("ReLU from -1 to 1", "int8", graphs.unary("RELU_N1_TO_1")),
        Case("float16 ReLU", "float32", graphs.unary("RELU")),
    ),
    "power-of-two": (Case("float16 exponential", "float32", graphs.unary("EXP")),),
    "fused-add": (Case("convolution with fused add", "uint8", graphs.convolution_and_add()),),
    "batch-norm": (
        Case("batch norm", "int8", graphs.batch_norm),
        Case("float16 batch norm", "float32", graphs.batch_norm),
    ),
    "folded-pad": (Case("convolution with folded pad", "int8", graphs.pad_and_convolution),),
    "pool-pad": (
        Case("max pool with folded pad", "int8", graphs.pad_and_pool("MAX_POOL_2D", -128)),
        Case("average pool with folded pad", "int8", graphs.pad_and_pool("AVERAGE_POOL_2D", 5)),
    ),
    "folded-relu": (Case("float16 convolution with folded ReLU", "float32", graphs.convolution_and_relu),),
    "table-then-add": (Case("convolution with fused hard-swish and add", "int8", graphs.residual_hard_swish),),
    "merged-siblings": (Case("two convolutions of one input", "int8", graphs.siblings),),
    "shared-table": (Case("two layers with one table", "int8", graphs.two_layers_with_one_table),),
    "interlaced-rows": (
        Case("convolution in interlaced rows", "int8", graphs.convolution((1, 48, 48, 256), 16, dilation=12)),
        Case("convolution in two sets of rows", "int8", graphs.convolution((1, 6, 272, 256), 16, dilation=2)),
    ),
    "few-kernels": (Case("convolution a few kernels at a time", "int8", graphs.convolution((1, 5, 5, 1024), 21, 5)),),
    "several-cores": (
        Case("bands of rows on several cores", "int8", graphs.bands_of_rows, RKNPU_CORES),
        Case("kernels on several cores, with a barrier", "uint8", graphs.layers_with_a_barrier, RKNPU_CORES),
    ),
    "in-place-concatenation": (Case("concatenate in place", "int8", graphs.concatenation_in_place),),
    "convolved-twice": (Case("float16 convolution with SiLU", "float32", graphs.convolution_and_silu),),
    "passes-by-scale": (Case("convolution in passes by scale", "int8", graphs.scales_far_apart),),
    "host-head": (Case("distances decoded on the host", "int8", graphs.expected_values),),
    "host-detection": (Case("detections picked on the host", "uint8", graphs.detection),),
    "computed-bias": (_SCORES,),
    "softmax": (
        Case("softmax", "int8", graphs.unary("SOFTMAX", (20, 21), source=(20, 21), scale=1 / 256, zero=-128, beta=2.0)),
        Case(
            "float16 softmax of one long row", "float32", graphs.unary("SOFTMAX", (1, 200), source=(1, 200), beta=3.0)
        ),
    ),
    "attention": (
        Case("attention", "int8", graphs.attention(2, 180)),
        Case("attention with a bias", "int8", graphs.attention(2, 40, with_bias=True)),
    ),
    "paired-tables": (Case("attention and a function in one table", "int8", graphs.attention_and_two_functions),),
    "tiled-mean": (
        Case(
            "mean in tiles",
            "int8",
            graphs.unary("MEAN", (1, 1, 1, 32), [1, 2], source=(1, 20, 20, 32), scale=0.004, keep_dims=True),
        ),
    ),
    "shifted-maxima": (Case("max pool that skips pixels", "int8", graphs.pool("MAX_POOL_2D", 2, 3)),),
    "resize-by-matrices": (
        Case("bilinear resize by 3", "int8", graphs.resize("RESIZE_BILINEAR", 30, half_pixel_centers=True)),
    ),
    "long-stride": tuple(
        Case(f"convolution at stride {n}", "int8", graphs.convolution((1, 22, 22, 16), size=2, stride=n))
        for n in range(3, 8)
    ),
    "long-dilation": tuple(
        Case(
            f"convolution dilated by {n}",
            "int8",
            graphs.convolution((1, n + 4, n + 4, 16), size=2, dilation=n, same_padding=False),
        )
        for n in (3, 6, 12, 32)
    ),
    "other-kernel": tuple(
        Case(f"convolution {n}x{n}", "int8", graphs.convolution((1, n + 2, n + 2, 16), 16, n, same_padding=False))
        for n in (4, 9, 31)
    ),
    "long-pad": tuple(
        Case(f"convolution padded by {n}", "int8", graphs.convolution((1, 18, 18, 16), size=n + 1, dilation=2))
        for n in (4, 6)
    ),
    "deep-input": (Case("convolution of 9000 channels", "int8", graphs.convolution((1, 1, 1, 9000), size=1)),),
    "other-pool": (
        Case("max pool 4x4", "int8", graphs.pool("MAX_POOL_2D", 4, 4)),
        Case("max pool 7x7, padded", "int8", graphs.pool("MAX_POOL_2D", 7, 1)),
    ),
}

# By name. Those of the best proven strategies come first, which is the order in which a board should meet them.
CASES = {case.name: case for strategy in STRATEGIES for case in CASES_BY_STRATEGY[strategy]}
