apiVersion: v2
name: fedthorn
description: One party of a FedThorn federation, which is the server, a site or the helper
version: 0.3.0
appVersion: 0.3.0
# From this version, a Job heeds its podFailurePolicy and its podReplacementPolicy by default.
kubeVersion: ">=1.29.0-0"
