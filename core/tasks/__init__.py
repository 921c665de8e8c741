"""A task owns the losses, metrics and predictions of what is learnt. It sees only tensors."""
