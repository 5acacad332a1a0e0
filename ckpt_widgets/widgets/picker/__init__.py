"""Choosing a checkpoint on screen: from the kernel's files, by URL or Hub name, or among a notebook's models."""
