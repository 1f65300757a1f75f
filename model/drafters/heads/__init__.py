"""Draft heads (EAGLE-3, DFlash, DSpark), which read the target's hidden states and so run on its worker."""
