"""The record of a deployed run: the server's signed log, and what each site keeps of it."""
