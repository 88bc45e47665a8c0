"""Trains an image classifier on folders of JPEG files, one for each class, with Lightning."""

import argparse
from pathlib import Path

import lightning
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Photos(Dataset):
    def __init__(self, folder):
        self.classes = sorted(path.name for path in folder.iterdir())
        self.samples = [(path, self.classes.index(path.parent.name)) for path in sorted(folder.glob("*/*.jpg"))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        with Image.open(path) as image:
            pixels = np.array(ImageOps.fit(image.convert("RGB"), (64, 64)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, label


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.save_hyperparameters()
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, classes)
        self.layers = nn.Sequential(block(3, 64), block(64, 128), block(128, 256), *head)

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.log("accuracy", (self.layers(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="with the folders train and validation")
    parser.add_argument("output")
    options = parser.parse_args()

    train = Photos(options.data / "train")
    validation = Photos(options.data / "validation")
    loading = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}
    trainer = lightning.Trainer(  # it logs to a file, and saves a checkpoint after each epoch
        default_root_dir=options.output, max_epochs=2, accumulate_grad_batches=2, log_every_n_steps=5
    )
    trainer.fit(
        Classifier(len(train.classes)), DataLoader(train, shuffle=True, **loading), DataLoader(validation, **loading)
    )
    print("\nglobal_step", trainer.global_step)


if __name__ == "__main__":
    main()
