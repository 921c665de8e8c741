"""Engines carry the same ServerApp and ClientApp. They differ only in the Grid between the two."""
