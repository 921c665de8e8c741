"""The ClientApp, its Byzantine variants and its deployment."""
