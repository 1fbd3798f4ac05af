"""Forecasts a model's speed and memory on a device, without loading its weights."""
