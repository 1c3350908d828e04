"""The field types and settings that all packages share. Nothing here imports torch."""
