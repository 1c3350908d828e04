"""Vanilla: empirical risk minimisation on the clean images alone."""

from weatherproof.methods.base import Method, omit_counterpart


class Vanilla(Method):
    capturable = True
    accepts_any_range = True
    counterpart = omit_counterpart
