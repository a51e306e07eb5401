"""The Llama-family decoder, and its way in from and out to Hugging Face folders."""
