"""Between text and tokens: the tokenizer, chat templates, streamed text and stop strings."""
