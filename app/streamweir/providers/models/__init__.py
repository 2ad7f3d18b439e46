"""Model metadata: hosts, capabilities and prices."""
