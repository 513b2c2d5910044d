"""dlib's face ResNet (Davis King), loaded from dlib's serialization format."""

import io
import math
import re
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, max_pool2d, pad

from hfr_core.errors import HfrError
from hfr_core.networks.backbones.base import Backbone

RGB_MEANS = (122.782, 117.001, 104.298)
STAGES = ((32, 3), (64, 4), (128, 3), (256, 3), (256, 1))  # channels, residual blocks
LAYER_TAG_PATTERN = re.compile(rb"\x01\x05con_\d|\x01\x07affine_|\x01\x04fc_2")


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, downsample: bool = False) -> None:
        super().__init__()
        self.downsample = downsample
        self.first = nn.Conv2d(
            in_channels, out_channels, 3, stride=2 if downsample else 1, padding=0 if downsample else 1
        )
        self.second = nn.Conv2d(out_channels, out_channels, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.second(self.first(x).relu_())
        if self.downsample:  # dlib adds tensors of unequal shapes by padding their ends with zeros
            x = avg_pool2d(x, 2)
            channel_padding, pixel_padding = y.shape[1] - x.shape[1], x.shape[2] - y.shape[2]
            x, y = pad(x, (0, 0, 0, 0, 0, channel_padding)), pad(y, (0, pixel_padding, 0, pixel_padding))
        return (x + y).relu_()


class DlibResnet(Backbone):
    dimensions, input_size, center_crop_size = 128, 150, 123
    feature_scale, learning_rate_scale = 32.0, 0.03

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 7, stride=2)
        self.pairs = nn.Sequential(*(BasicBlock(32, 32) for _ in range(STAGES[0][1])))
        for (in_channels, _), (channels, block_count) in pairwise(STAGES):
            self.pairs.append(BasicBlock(in_channels, channels, downsample=True))
            self.pairs.extend(BasicBlock(channels, channels) for _ in range(block_count - 1))
        self.fc = nn.Linear(256, self.dimensions, bias=False)

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return the pooled outputs of the second and third stages, with 8x8 and 4x4 pixels."""
        second_stage = self.pairs[:7](self._apply_stem(images))
        return [avg_pool2d(second_stage, 3, stride=2), avg_pool2d(self.pairs[7:10](second_stage), 2)]

    def _apply_stem(self, images: Tensor) -> Tensor:
        planes = [plane - mean / 255 for plane, mean in zip(images.unbind(1), RGB_MEANS, strict=True)]
        x = torch.stack(planes, dim=3).permute(0, 3, 1, 2) * (255 / 256)
        return max_pool2d(self.stem(x), 3, stride=2).relu()

    def compute_embeddings(self, images: Tensor) -> Tensor:
        return self._apply_head(self.pairs(self._apply_stem(images)))

    def compute_embeddings_and_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The maps are those of the third and fourth stages, each with 4x4 pixels."""
        third_stage = self.pairs[:10](self._apply_stem(images))
        fourth_stage = self.pairs[10:13](third_stage)
        return self._apply_head(self.pairs[13](fourth_stage)), [avg_pool2d(third_stage, 2), fourth_stage]

    def _apply_head(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 would lose the small differences between faces
            return self.fc(x.mean((2, 3), dtype=torch.float32))

    def read_weights(self, file: Path) -> dict[str, Tensor]:
        """Read dlib's file, folding the fixed affine layer that follows each convolution into that convolution."""
        convolutions = {name: layer for name, layer in self.named_modules() if isinstance(layer, nn.Conv2d)}
        state = {}
        try:
            *tensors, fc_weight = _parse_tensors(file.read_bytes())
            for (name, layer), values, affine in zip(convolutions.items(), tensors[::2], tensors[1::2], strict=True):
                weight, bias = values.split([layer.weight.numel(), layer.out_channels])
                scale, shift = affine.view(2, -1)
                state[f"{name}.weight"] = weight.view(layer.weight.shape) * scale[:, None, None, None]
                state[f"{name}.bias"] = bias * scale + shift
            return state | {"fc.weight": fc_weight.view(256, self.dimensions).T.contiguous()}
        except (ValueError, RuntimeError, IndexError):
            raise HfrError(f"{file} is damaged, or not dlib's face recognition model.") from None


def _parse_tensors(content: bytes) -> list[Tensor]:
    """Return the flat parameters of each layer that has any. They follow its tag, a version and four dimensions."""
    stream, tensors = io.BytesIO(content), []

    def read_integer() -> int:
        return int.from_bytes(stream.read(stream.read(1)[0]), "little")

    while tag := LAYER_TAG_PATTERN.search(content, stream.tell()):
        stream.seek(tag.end())
        header = [read_integer() for _ in range(7 if b"fc" in tag[0] else 5)]
        tensors.append(torch.frombuffer(bytearray(stream.read(4 * math.prod(header[-4:]))), dtype=torch.float32))
    return tensors
