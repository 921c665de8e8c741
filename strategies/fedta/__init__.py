"""Two-tier FedTA: a teacher on the server, assistants in the middle, students on devices."""
