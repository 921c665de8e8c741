"""Byzantine clients, one attack to a file, and what it takes to write one."""

from fedthorn.client.attacks.base import Attack, Collusion, Scene, Silence

__all__ = ["Attack", "Collusion", "Scene", "Silence"]
