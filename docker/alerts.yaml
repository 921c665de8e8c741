# Prometheus alert rules for `fedthorn server --metrics`. List this file under `rule_files`.
groups:
  - name: fedthorn
    rules:
      - alert: FedThornServerDown
        # A server that has finished its run exits, which is no cause for alarm.
        expr: >
          up == 0
          and on (job, instance) last_over_time(fedthorn_state{state="finished"}[1w]) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The server {{ $labels.instance }} is gone, and its run has not finished.

      - alert: FedThornBelowQuorum
        expr: fedthorn_waiting{reason="quorum"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No round can end on {{ $labels.instance }} until more sites, or the helper, are back.

      - alert: FedThornRoundOverdue
        # By the time of the scrape, since many quick rounds may have ended after it.
        expr: >
          timestamp(fedthorn_last_round_timestamp_seconds) - fedthorn_last_round_timestamp_seconds
          > 5 * fedthorn_round_seconds
          and fedthorn_remaining_seconds > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The round on {{ $labels.instance }} is taking far longer than the others.

      - alert: FedThornModelUnchanged
        expr: fedthorn_model_unchanged == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The rounds on {{ $labels.instance }} leave the model as it was.

      - alert: FedThornSiteDisconnected
        expr: >
          fedthorn_site_connected == 0
          and on (job, instance) fedthorn_state{state="running"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.site }} is not connected."

      - alert: FedThornSiteFlagged
        expr: fedthorn_site_standing{standing="flagged"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The rule has flagged {{ $labels.site }}.
