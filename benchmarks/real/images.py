"""A CNN with flips and shifts on CIFAR-10, with its true labels or with CIFAR-10N's."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import typicality

from .workload import Workload, compute_classification_loss, score_classification, split_table

ENCODER = "timm/resnet18.a1_in1k"  # the default for image files. An array would be indexed by its pixels
IMAGE_SIZE = 32
MAX_SHIFT = 2


class Cifar10(Workload):
    arms = ("InfoBatch", "adaptive, antithetic", "adaptive")
    label_column = "label"
    initial_log2_rate = -2.5

    def __init__(self, setup):
        super().__init__(setup)
        self.batch_size, self.epochs = (256, 16) if setup.is_full_size else (64, 8)
        counts = (None, 5000) if setup.is_full_size else (20_000, 10_000)
        self.table, validation = split_table(self.read_table("cifar10", "train"), *counts)
        self.row_count = len(self.table)
        images, self.labels = self.decode_table(self.table, self.label_column)
        self.padded_images = F.pad(images, (MAX_SHIFT,) * 4, mode="reflect").permute(0, 2, 3, 1).contiguous()
        self.held_out = {
            "validation": self.decode_table(validation, "label"),
            "test": self.decode_table(self.read_table("cifar10", "test"), "label"),
        }

    def decode_table(self, table, label_column):
        images = self.to_device(decode_images(table)).permute(0, 3, 1, 2)
        return (images - 120.0) / 64, self.to_device(table[label_column].to_pylist())

    def build_index(self, store):
        labels = self.table[self.label_column].to_numpy()
        return typicality.build(
            decode_images(self.table), labels, encoder=ENCODER, store=store, progress=False
        )

    def create_model(self, is_timed):
        if self.setup.is_full_size:
            layers = [*create_block(3, 64, 1), *create_block(64, 128), Residual(128)]
            layers += [*create_block(128, 256), *create_block(256, 512), Residual(512)]
        else:
            layers = [nn.Conv2d(3, 16, 2, stride=2), nn.ReLU()]
            layers += [*create_block(16, 32), *create_block(32, 64), *create_block(64, 128)]
        head = nn.Linear(512 if self.setup.is_full_size else 128, 10)
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
        model.to(self.device, memory_format=torch.channels_last)
        return model, torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=5e-4, nesterov=True)

    def compute_loss(self, model, rows, weights, draws):
        if draws is None:
            uniforms = torch.rand(len(rows), 3)
        else:
            uniforms = np.column_stack([draws.generate_alternating(0), draws.generate_points(1, 2)])
        uniforms = self.to_device(uniforms)
        pixels = torch.arange(IMAGE_SIZE, device=self.device)
        top, left = (uniforms[:, 1:] * (2 * MAX_SHIFT + 1)).long().T[:, :, None]
        columns = left + torch.where(uniforms[:, :1] < 0.5, pixels.flip(0), pixels)
        images = self.padded_images[rows[:, None, None], (top + pixels)[:, :, None], columns[:, None]]
        with torch.autocast(self.device, enabled=self.device == "cuda", dtype=torch.bfloat16):
            logits = model(images.permute(0, 3, 1, 2))
        return compute_classification_loss(logits.float(), self.labels[rows], weights)

    def evaluate_model(self, model, split):
        images, labels = self.held_out[split]
        return score_classification(torch.cat([model(part) for part in images.split(250)]), labels)


class Cifar10N(Cifar10):
    """The training labels are one crowd worker's. The held-out labels are the true ones."""

    arms = ("InfoBatch", "noisy labels, antithetic")
    label_column = "noisy_label"


class Residual(nn.Sequential):
    def __init__(self, width):
        super().__init__(*create_block(width, width, 1), *create_block(width, width, 1))

    def forward(self, inputs):
        return inputs + super().forward(inputs)


def create_block(input_width, width, pool_size=2):
    convolution = nn.Conv2d(input_width, width, 3, padding=1, bias=False)
    pooling = nn.MaxPool2d(pool_size) if pool_size > 1 else nn.Identity()
    return convolution, pooling, nn.BatchNorm2d(width), nn.ReLU()


def decode_images(table):
    return np.stack([Image.open(io.BytesIO(data)).convert("RGB") for data in table["image"].to_pylist()])
