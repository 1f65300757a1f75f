"""What all APIs share: the parsed request (`Call`), its engine outputs (`Job`), tool calls and replies."""
