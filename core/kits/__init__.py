"""What a deployed party is given: its kit, keys, certificates and list of members."""
