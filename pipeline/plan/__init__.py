"""Queues, events and memory as plain data."""
