"""From a trained classifier to logits, with or without test-time adaptation."""
