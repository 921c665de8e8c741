"""What a process is doing, as it tells `fedthorn status`. Nothing here needs torch or numpy."""
