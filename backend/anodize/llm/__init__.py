"""Export and run Hugging Face language models."""
