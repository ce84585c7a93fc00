"""Between text and tokens: the tokenizer, chat templates, stop strings and tool calls."""
