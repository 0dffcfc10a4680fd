"""The Hugging Face trainers with and without a sampler."""
