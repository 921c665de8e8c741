"""Training methods: what changes in the clients' local step, and travels beside the weights."""
