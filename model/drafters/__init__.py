"""Proposers that run on a device. Each is a `Drafter`, which the engine knows only by its `DrafterSpec`."""
