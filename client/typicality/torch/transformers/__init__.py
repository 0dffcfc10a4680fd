"""Integration with the Hugging Face Trainer."""

from typicality.core.versions import check_version

check_version("transformers", minimum="5.27", below="6")

from typicality.torch.transformers.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
