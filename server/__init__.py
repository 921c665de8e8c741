"""The ServerApp, its run folder and its deployment."""
