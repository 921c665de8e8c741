"""Flower's Fleet API over gRPC, both ends. No other folder uses gRPC or Flower's protobufs."""
