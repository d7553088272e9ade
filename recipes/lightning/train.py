"""A plain Lightning script, with a tiny model. It knows nothing of trainflow."""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

parser = argparse.ArgumentParser()
parser.add_argument("--dirpath")
parser.add_argument("--ckpt_path")
parser.add_argument("--num_nodes", type=int)
options = parser.parse_args()


class Autoencoder(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.GELU(), torch.nn.Linear(16, 64))

    def training_step(self, batch):
        return (self.layers(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.manual_seed(0)
saver = ModelCheckpoint(options.dirpath, every_n_epochs=10, save_top_k=-1)
trainer = Trainer(
    max_epochs=30, num_nodes=options.num_nodes, devices=1, strategy="ddp", callbacks=[saver], logger=False
)
trainer.fit(Autoencoder(), torch.utils.data.DataLoader(torch.randn(800, 64), 4), ckpt_path=options.ckpt_path or None)
