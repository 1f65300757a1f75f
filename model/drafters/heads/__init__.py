"""Drafters that read the target's hidden states, and so run on its worker: EAGLE-3, DFlash and DSpark."""
