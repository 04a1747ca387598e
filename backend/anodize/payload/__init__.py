"""Writes and reads the flatbuffer that the runtime executes. Loads without torch."""
