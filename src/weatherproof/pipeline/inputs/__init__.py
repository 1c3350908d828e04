"""Loading a job's inputs for the library. Unlike the store, this code is part of addresses."""
