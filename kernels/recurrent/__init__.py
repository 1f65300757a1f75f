"""Kernels of a gated delta-rule layer (Gated DeltaNet), whose state can roll back rejected tokens."""
