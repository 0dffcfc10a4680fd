"""Integration with TRL's supervised fine-tuning."""

from typicality.core.versions import check_version

check_version("trl", minimum="1.21", below="2")

from typicality.torch.trl.trainer import SFTTrainer  # noqa: E402

__all__ = ["SFTTrainer"]
