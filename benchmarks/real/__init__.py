"""The study on real networks: a CNN, fine-tuned MiniLM, contrastive embeddings and a language model."""
