"""One view of an image as `forward(pixels, width) -> features`, through `get_image_features`.

transformers' encoders take many images of many sizes at once, and sort them out by the values of
tensors. Here there is one view, whose size is a number in the graph, so that code is stood in for.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.vision_utils import _interpolation_axis_taps_weights

from anodize.llm.float32 import Unrounded
from anodize.llm.patching import replacing
from anodize.tasks.image_rule import ImageRule


class Packing(Enum):
    """How an encoder takes pixels, by the input that tells it their places."""

    PLANES = None  # [3, height, width], of one size
    CELLS = "image_grid_thw"  # the patches, cell by cell
    POSITIONED = "image_position_ids"  # the patches, row by row, padded to one length
    SHAPED = "spatial_shapes"  # the same


class Viewer(nn.Module):
    """`pixels` is a view's bytes, in order. It has one row, or as many as the view has cells.

    `example` is what the model's processor gives for some image.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        model: PreTrainedModel,
        rule: ImageRule,
        settings: dict[str, Any],
        example: dict[str, Any],
    ) -> None:
        super().__init__()
        self.model = model
        self.rule = rule
        self.packing = next((each for each in Packing if each.value in example), Packing.PLANES)
        self.example_shape = example["pixel_values"].shape
        self.patch = settings.get("encoder_patch_size") or settings.get("patch_size") or 0
        self.frames = settings.get("temporal_patch_size", 1)
        scale = settings["rescale_factor"] if settings.get("do_rescale") else 1
        normalizes = settings.get("do_normalize")
        mean, deviation = (settings["image_mean"], settings["image_std"]) if normalizes else (0, 1)
        self.register_buffer("mean", torch.tensor(mean) * (1 / scale), persistent=False)
        self.register_buffer("deviation", torch.tensor(deviation) * (1 / scale), persistent=False)

    def arguments(self, view: Tensor) -> tuple[Tensor, Tensor]:
        """Those of `forward`, for uint8 [height, width, 3]."""
        cell = self.rule.cell
        pixels = view.reshape(-1, 3 * cell**2) if cell else view.reshape(1, -1)
        return pixels, torch.tensor([view.shape[1]])

    def sizes(self) -> tuple[Any, None]:
        return {0: Dim("cells", min=1, max=self.rule.view_tokens)} if self.rule.cell else None, None

    def forward(self, pixels: Tensor, width: Tensor) -> Tensor:
        inputs = self.inputs(pixels, width)
        one_view = _OneView(is_padded=self.packing in (Packing.POSITIONED, Packing.SHAPED))
        hooks: dict[str, Callable[..., Any]] = {"torch_compilable_check": lambda *_: None}
        if self.packing is Packing.CELLS:
            hooks |= _Cells(self._places(pixels, width), inputs["image_grid_thw"], one_view).hooks()
        with replacing(self.model, hooks), one_view, Unrounded():
            features = self.features(inputs)
        return features[torch.arange(pixels.shape[0])] if self.rule.cell else features

    def features(self, inputs: dict[str, Tensor]) -> Tensor:
        """A row for each token, with those for the first layers after its own."""
        output = self.model.get_image_features(**inputs, return_dict=True)
        kinds = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        joined = [kind if isinstance(kind, Tensor) else torch.cat(list(kind)) for kind in kinds]
        return torch.cat([kind.flatten(0, -2).float() for kind in joined], dim=1)

    def inputs(self, pixels: Tensor, width: Tensor) -> dict[str, Tensor]:
        """As the model's processor gives them."""
        if self.packing is Packing.PLANES:
            *leading, _, height, across = self.example_shape
            planes = self._normalized(pixels.view(height, across, 3)).permute(2, 0, 1)
            return {"pixel_values": planes[(None,) * len(leading)]}

        rows, columns = self._places(pixels, width)
        count = pixels.shape[0] * (self.rule.cell // self.patch) ** 2
        is_real = torch.arange(rows.shape[0]) < count
        within = torch.arange(self.patch)
        lines = (rows * is_real * self.patch)[:, None, None] + within[:, None]
        places = lines * width + (columns * self.patch)[:, None, None] + within
        patches = self._normalized(pixels.view(-1, 3)[places])
        across = width // self.patch
        shape = torch.cat([torch.full((1,), count) // across, across])[None]
        if self.packing is Packing.CELLS:
            still = patches.permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, self.frames, -1, -1)
            grid = functional.pad(shape, (1, 0), value=1)
            return {"pixel_values": still.flatten(1), "image_grid_thw": grid}
        inputs = {"pixel_values": torch.where(is_real[:, None], patches.flatten(1), 0)[None]}
        if self.packing is Packing.SHAPED:
            return inputs | {"pixel_attention_mask": is_real[None].int(), "spatial_shapes": shape}
        positions = torch.where(is_real[:, None], torch.stack([columns, rows], dim=1), -1)
        return inputs | {"image_position_ids": positions[None]}

    def _normalized(self, pixels: Tensor) -> Tensor:
        return (pixels.float() - self.mean) / self.deviation

    def _places(self, pixels: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
        """The row and the column of each patch."""
        if self.packing is not Packing.CELLS:
            index, across = torch.arange(self.example_shape[1]), width // self.patch
            return index // across, index % across
        side, across = self.rule.cell // self.patch, width // self.rule.cell
        index = torch.arange(pixels.shape[0] * side**2)
        cell = index // side**2
        return cell // across * side + index // side % side, cell % across * side + index % side


_LENGTH = "a length that depends on the image"


class _OneView(TorchFunctionMode):
    """Splitting by image leaves one piece, and a mask's choice keeps all, with the padding last."""

    def __init__(self, is_padded: bool) -> None:
        super().__init__()
        self.is_padded = is_padded
        # Attention within windows is a mask here, where transformers splits the patches up.
        self.windows: Tensor | None = None
        self._is_in_windows = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.tolist:
            return [_LENGTH] * len(args[0])
        # In a trace, `tolist` asks for each element.
        if func is Tensor.item:
            return _LENGTH
        if func in (torch.split, Tensor.split) and args[1] in ([_LENGTH], [_LENGTH] * 2):
            self._is_in_windows = len(args[1]) == 2
            return (args[0],)
        if func is Tensor.__getitem__ and _is_mask(args[1]):
            return args[0].flatten(0, args[1].dim() - 1)
        # PyTorch's own would assert on the values.
        if func is functional.one_hot:
            return (args[0][..., None] == torch.arange(args[1])).long()
        if func is torch.argsort and self.windows is not None:
            return args[0]
        if func is functional.scaled_dot_product_attention:
            if self._is_in_windows and self.windows is not None:
                kwargs["attn_mask"] = self.windows[:, None] == self.windows
            elif _is_mask(kwargs.get("attn_mask")) and not self.is_padded:
                kwargs["attn_mask"] = None
        if func in (functional.conv2d, functional.conv3d):
            return _convolved(func, *args, **kwargs)
        return func(*args, **kwargs)


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype is torch.bool


def _convolved(
    convolve: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """With float32 activations. A filter as large as its input is a linear layer."""
    if x.shape[1:] == weight.shape[1:] and not any(options[1]):
        products = functional.linear(x.flatten(1), weight.flatten(1), bias)
        return products[(..., *[None] * (x.dim() - 2))]
    narrow = None if bias is None else bias.to(weight.dtype)
    return convolve(x.to(weight.dtype), weight, narrow, *options).float()


class _Cells:
    """Stands in for the functions of `vision_utils`, which loop over a grid's values."""

    def __init__(self, places: tuple[Tensor, Tensor], grid: Tensor, one_view: _OneView) -> None:
        self._places = places
        self._grid = grid
        self._one_view = one_view

    def hooks(self) -> dict[str, Callable[..., Any]]:
        return {
            "get_vision_position_ids": lambda *_, **__: torch.stack(self._places, dim=1),
            "get_vision_attention_seqlens": lambda *_, **__: (torch.zeros(2), None),
            "get_vision_interpolation_indices_and_weights": self._interpolation,
            "get_vision_window_index": self._windows,
        }

    def _interpolation(
        self, _: Tensor, num_grid_per_side: int, mode: str, align_corners: bool, **options: Any
    ) -> tuple[Tensor, Tensor]:
        settings = (num_grid_per_side, mode, align_corners, options.get("padding", "border"))
        (rows, row_weights), (columns, column_weights) = (
            _interpolation_axis_taps_weights(places, size, *settings)
            for places, size in zip(self._places, self._grid[0, 1:].split(1), strict=True)
        )
        indices = rows[:, :, None] * num_grid_per_side + columns[:, None]
        return indices.flatten(1), (row_weights[:, :, None] * column_weights[:, None]).flatten(1)

    def _windows(
        self, _: Tensor, spatial_merge_size: int, window_size: int, patch_size: int, **__: Any
    ) -> tuple[Tensor, Tensor]:
        """The cells keep their order. Two lengths tell attention that it is within windows."""
        rows, columns = self._places
        side = window_size // spatial_merge_size // patch_size * spatial_merge_size
        self._one_view.windows = rows // side * self._grid[0, 2] + columns // side
        return torch.arange(rows.shape[0] // spatial_merge_size**2), torch.zeros(3)
