"""Test-time adaptation (TTA) methods. Each wraps a network, and maps batches to logits."""
