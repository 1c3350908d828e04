"""What every job needs from the machine: a device, safe files, checkpoints, a log."""
