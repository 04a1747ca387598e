"""Convolution, and what fuses with it."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import assert_matches, check, delegate, in_float64


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


class Residual(nn.Sequential):
    def forward(self, x):
        return (x + super().forward(x)).relu()


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels).eval()
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_kind_of_filter_on_images_of_changing_size(layout):
    model = Each(
        [
            nn.Conv2d(16, 9, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
            nn.Conv2d(16, 32, 3, groups=4, bias=False),
            nn.Conv2d(16, 32, 3, groups=16, padding=1),
            nn.ConvTranspose2d(16, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
            nn.ConvTranspose2d(16, 3, (2, 3), stride=(3, 2), dilation=2),
        ]
    )

    def image(height):
        return torch.randn(2, 16, height, 7).to(memory_format=layout)

    loaded = check(model, image(9), dynamic=[{2: Dim("height", min=5, max=20)}])
    x = image(14)
    assert_matches(loaded(x), in_float64(model, x))


def test_a_convolution_with_its_norm_activation_and_residual_is_one_dispatch():
    def block():
        first, second = (nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(2))
        return Residual(first, batch_norm(16), nn.ReLU(), second, batch_norm(16))

    stem = nn.Conv2d(3, 16, 3), batch_norm(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, block(), block(), nn.AdaptiveAvgPool2d(1))
    assert check(model, torch.randn(1, 3, 18, 18)).explain().dispatches == 1 + 1 + 4 + 1


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_small_windows_over_a_large_image(layout):
    model = Each([nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.MaxPool2d(3, 1, 1)]).half()
    check(model, torch.randn(1, 8, 47, 44).half().to(memory_format=layout))


def test_a_dynamic_batch_keeps_its_whole_range():
    model, batch = nn.Conv2d(3, 8, 3), {0: Dim("batch", min=1, max=32)}
    loaded = delegate(model, torch.randn(2, 3, 5, 5), dynamic=[batch])
    for x in (torch.randn(1, 3, 5, 5), torch.randn(32, 3, 5, 5)):
        assert_matches(loaded(x), in_float64(model, x))


def test_a_convolution_that_has_another_reader_is_not_changed_by_its_norm():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), Each([batch_norm(8), nn.ReLU()]))
    check(model, torch.randn(1, 3, 5, 5))
