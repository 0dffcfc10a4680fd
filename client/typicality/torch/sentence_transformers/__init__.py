"""Integration with sentence-transformers."""

from typicality.core.versions import check_version

check_version("sentence-transformers", minimum="6.3", below="7")

from typicality.torch.sentence_transformers.batch_sampler import ContrastiveBatches  # noqa: E402
from typicality.torch.sentence_transformers.trainer import SentenceTransformerTrainer  # noqa: E402

__all__ = ["ContrastiveBatches", "SentenceTransformerTrainer"]
