"""Every case that has a name."""

from dataclasses import replace

from deformkit._cli.bench.cases import AggregateCase, AttentionCase, Case, ConvCase

# Layers of published networks: name, class, batch, channels in and out, size.
# The classes "one" and "many" count offset groups.
_LAYERS = (
    ConvCase("r50-c3", "one", 1, 128, 128, (100, 168)),  # ResNet-50 detector, stages 3 to 5
    ConvCase("r50-c4", "one", 2, 256, 256, (50, 84)),
    ConvCase("r50-c5", "one", 2, 512, 512, (25, 42)),
    ConvCase("dbnet-s2", "one", 1, 128, 128, (160, 160), stride=2),  # text detection
    ConvCase("centernet", "one", 1, 64, 64, (128, 128)),  # upsampling
    ConvCase("birefnet-k7", "one", 1, 64, 256, (64, 64), kernel=7),  # matting
    ConvCase("fewshot", "one", 64, 640, 640, (10, 10)),  # ResNet-12
    ConvCase("edvr", "many", 1, 64, 64, (180, 320), offset_groups=8),  # video alignment
    ConvCase("basicvsr", "many", 1, 128, 64, (180, 320), offset_groups=16),
    ConvCase("restore", "many", 1, 160, 64, (256, 256), offset_groups=8),  # video restoration
    ConvCase("resnext", "grouped", 1, 512, 512, (50, 84), groups=32),
    ConvCase("depthwise", "grouped", 1, 128, 128, (56, 56), groups=128),
    ConvCase("tiny", "tiny", 1, 16, 16, (16, 16)),
)
DEFAULT_GROUPS = tuple(dict.fromkeys(layer.group for layer in _LAYERS))

# Deformable DETR's feature maps for an image of 800x1333.
DETR_LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))

CASES: tuple[Case, ...] = (
    *_LAYERS,
    # Deformable large-kernel attention.
    ConvCase("lka-k5", "per-channel", 1, 96, 96, (56, 56), kernel=5, groups=96, offset_groups=96),
    ConvCase("dw-og16", "per-channel", 1, 64, 64, (56, 56), groups=64, offset_groups=16),
    ConvCase("edvr-og64", "per-channel", 1, 64, 64, (96, 96), offset_groups=64),
    ConvCase("depthwise-k7", "large-kernel", 1, 128, 128, (56, 56), kernel=7, groups=128),
    ConvCase("3-to-16", "thin", 1, 3, 16, (224, 224)),  # a first layer
    ConvCase("gray", "thin", 1, 1, 16, (224, 224)),
    ConvCase("rgb", "thin", 1, 3, 3, (256, 256)),  # a learned warp
    ConvCase("head", "thin", 1, 256, 1, (56, 56), kernel=1),
    ConvCase("p6", "small-maps", 1, 256, 256, (4, 6)),  # the top of a feature pyramid
    ConvCase("p7", "small-maps", 1, 512, 512, (2, 2), stride=2),
    ConvCase("4x4", "unusual", 1, 4, 4, (4, 4)),
    ConvCase("kernel-1", "unusual", 1, 256, 256, (56, 56), kernel=1),
    ConvCase("kernel-7", "unusual", 1, 32, 32, (96, 96), kernel=7),
    ConvCase("100-to-75", "unusual", 1, 100, 75, (75, 100)),
    ConvCase("small-map", "unusual", 1, 512, 512, (16, 16)),
    ConvCase("1080p", "unusual", 1, 16, 16, (1080, 1920)),
    *(
        replace(layer, name=f"{layer.name}-{offsets}", group="offsets", offsets=offsets)
        for layer in _LAYERS
        if layer.name in ("r50-c3", "edvr")
        for offsets in ("zero", "smooth", "huge")
    ),
    ConvCase("conv1d", "1d-3d", 8, 256, 256, (4096,)),
    ConvCase("conv3d", "1d-3d", 1, 32, 32, (32, 32, 32)),
    ConvCase("gray-3d", "1d-3d", 1, 1, 16, (32, 64, 64)),
    ConvCase("depthwise-3d", "1d-3d", 1, 64, 64, (16, 32, 32), groups=64),
    *(AggregateCase(f"intern-{n}", "aggregation", 8, n, 224 // n) for n in (56, 28, 14, 7)),
    AttentionCase("encoder", "attention", 1, DETR_LEVELS),
    AttentionCase("decoder", "attention", 1, DETR_LEVELS, queries=300),
    AttentionCase("one-query", "attention", 1, ((100, 150),), queries=1),
    # Its samples would pass 2^31 elements.
    ConvCase("restore-23", "large", 23, 160, 64, (256, 256), offset_groups=8),
)
