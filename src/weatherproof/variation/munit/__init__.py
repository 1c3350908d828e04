"""MUNIT (Huang et al. 2018), the paper's variation model."""
