"""Between text and tokens: the tokenizer, chats, and the pieces of an output."""
