"""From options to models, devices and groups of workers, before any process starts."""
