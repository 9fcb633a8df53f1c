"""The conversion of a scan to a scaled problem: units, domain, prior and held-out views."""
