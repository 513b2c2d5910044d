"""Any vision model of timm or transformers as a backbone. It gets ArcFace's crop at its own size and normalization."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from hfr_core.errors import HfrError, require_package
from hfr_core.networks.backbones.base import ArcFaceBackbone
from hfr_core.storage.hub_models import CONFIG_FILE, HubModel

MAX_MAP_SIZE = 4  # the last feature map is pooled to at most this side


class HubBackbone(ArcFaceBackbone):
    model: Any
    mean: Tensor
    deviation: Tensor
    config_hash = ""

    def __init__(self, model: nn.Module, size: int, mean: Sequence[float], deviation: Sequence[float]) -> None:
        super().__init__()
        self.model, self.input_size = model.eval(), size
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation, dtype=torch.float32).view(-1, 1, 1))

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, which freezes the normalization statistics and disables dropout."""
        return super().train(False)

    def extra_repr(self) -> str:
        return f"config_hash={self.config_hash}"

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        x = self.compute_last_map(images)
        return [avg_pool2d(x, math.ceil(int(x.shape[-1]) / MAX_MAP_SIZE))]

    def compute_last_map(self, images: Tensor) -> Tensor:
        """Return the last (n, channels, height, width) feature map."""
        raise NotImplementedError

    def normalize_pixels(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.deviation


class TimmBackbone(HubBackbone):
    def __init__(self, directory: Path) -> None:
        require_package("timm", "hub", "A timm backbone")
        import timm

        model = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0)
        config = timm.data.resolve_model_data_config(model)
        super().__init__(model, config["input_size"][-1], config["mean"], config["std"])

    def compute_embeddings(self, images: Tensor) -> Tensor:
        return self.model(self.normalize_pixels(images))

    def compute_last_map(self, images: Tensor) -> Tensor:
        if not hasattr(self.model, "forward_intermediates"):
            raise HfrError(f"timm's {type(self.model).__name__} exposes no feature maps; remove the setting `maps`.")
        return self.model.forward_intermediates(self.normalize_pixels(images), indices=1, intermediates_only=True)[0]


class TransformersBackbone(HubBackbone):
    def __init__(self, directory: Path) -> None:
        require_package("transformers", "hub", "A Hugging Face backbone")
        import transformers

        transformers.logging.set_verbosity_error()  # it would list the unused weights of the classifier
        transformers.logging.disable_progress_bar()
        options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
        processor = transformers.AutoImageProcessor.from_pretrained(directory, **options)
        model, report = transformers.AutoModel.from_pretrained(
            directory,
            attn_implementation="eager",  # a configuration can otherwise name a kernel on the hub
            use_safetensors=True,
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
            raise ValueError(f"its weights lack {missing[0]}")
        if report["missing_keys"]:  # a classifier's checkpoint has no pooler, which would have random weights
            model.pooler = None
        size = (processor.do_center_crop and processor.crop_size) or processor.size
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        super().__init__(
            getattr(model, "vision_model", model),  # the image encoder of CLIP and the like
            size.get("height") or size["shortest_edge"],
            *((torch.tensor(values).view(-1) / scale).tolist() for values in (mean, deviation)),
        )
        self.is_bgr = bool(getattr(processor, "do_flip_channel_order", False))

    def compute_embeddings(self, images: Tensor) -> Tensor:
        """Return the pooler's output, or else the class token or the mean of the last feature map."""
        output = self._compute_output(images)
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        x = output.last_hidden_state
        return x[:, 0] if x.ndim == 3 else x.mean((2, 3))

    def compute_last_map(self, images: Tensor) -> Tensor:
        x = self._compute_output(images).last_hidden_state
        if x.ndim == 4:
            return x
        side = math.isqrt(int(x.shape[1]))  # the patches follow a few special tokens
        return x[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))

    def _compute_output(self, images: Tensor) -> Any:
        pixels = self.normalize_pixels(images)
        return self.model(pixel_values=pixels.flip(1) if self.is_bgr else pixels)


def load_hub_backbone(source: HubModel) -> HubBackbone:
    """Load `source`, and run it once to find its dimensions and to freeze the parameters that get no gradient."""
    try:
        is_timm = "architecture" in json.loads((source.directory / CONFIG_FILE).read_bytes())
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            backbone = (TimmBackbone if is_timm else TransformersBackbone)(source.directory)
            embeddings = backbone(torch.zeros(1, 3, backbone.crop_size, backbone.crop_size))
        _, backbone.dimensions = embeddings.shape
        embeddings.backward(torch.ones_like(embeddings))
    except HfrError:
        raise
    except Exception as error:  # the two libraries raise many exception types
        reason = str(error).strip().partition("\n")[0]
        raise HfrError(f"{source.directory} is not a vision backbone of timm or transformers: {reason}") from error
    for parameter in backbone.parameters():
        parameter.requires_grad_(parameter.grad is not None).grad = None
    backbone.config_hash = source.config_hash
    return backbone
