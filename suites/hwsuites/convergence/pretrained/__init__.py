"""Networks in Hugging Face's format. They need `transformers`, which is the extra `models`."""
