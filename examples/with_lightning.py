"""Lightning. Run: python examples/with_lightning.py"""

import lightning
import torch
import torch.nn.functional as F

import typicality
from digits import load_training_data, make_model, print_accuracy
from typicality.torch.lightning import DataModule


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch, batch_idx):
        (x, y), rows = batch
        return rows.loss(F.cross_entropy(self.model(x), y, reduction="none"))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    dataset, index = load_training_data()
    classifier = Classifier()
    trainer = lightning.Trainer(max_epochs=5, logger=False, enable_checkpointing=False)
    trainer.fit(classifier, DataModule(dataset, typicality.AdaptiveSampler(index, batch_size=50, epochs=5)))
    print_accuracy(classifier.model)
