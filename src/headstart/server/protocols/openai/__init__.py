"""The OpenAI API, with vLLM's extensions and our own."""
