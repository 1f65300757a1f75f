"""Turning options into models, devices and groups of workers, before any process starts."""
