"""Draft heads (EAGLE-3, MTP, DFlash, DSpark). They read the target's hidden states, so run on its worker."""
