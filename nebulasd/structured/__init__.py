"""Structured output: compiles a JSON Schema, a regex or a grammar into the form that workers take."""
