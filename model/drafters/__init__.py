"""Whatever proposes tokens on a device. Each is a `Drafter`, which the rest knows by its `DrafterSpec`."""
