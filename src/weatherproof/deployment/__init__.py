"""Using a trained classifier outside a study: prediction, scoring, monitoring and export."""
