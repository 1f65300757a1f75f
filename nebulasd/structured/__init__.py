"""From a schema, a pattern or a grammar to what workers take."""
