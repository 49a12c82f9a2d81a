"""Timers that wait for the device, and statistics that allow for a noisy machine."""
