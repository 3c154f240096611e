rule_files: [alerts.yml]
tests:
  - name: one replica that relays is enough
    interval: 1m
    input_series:
      - {series: 'tidings_alert{service="ai", instance="a", code="relay_off"}', values: 1x9}
      - {series: 'tidings_alert{service="ai", instance="b", code="relay_off"}', values: 0x9}
      - {series: 'tidings_alert{service="market", instance="a", code="relay_off"}', values: 1x9}
    alert_rule_test:
      - alertname: TidingsRelayOff
        eval_time: 5m
        exp_alerts:
          - exp_labels: {service: market, severity: page}
            exp_annotations: {summary: No replica of market relays, runbook: relay_off}
  - name: gauges that have stopped moving show a database outage
    interval: 1m
    input_series:
      - {series: 'tidings_sampled_timestamp_seconds{service="ai"}', values: 0+60x9}
      - {series: 'tidings_sampled_timestamp_seconds{service="market"}', values: 0x9}
    alert_rule_test:
      - alertname: TidingsDatabaseDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {service: market, severity: page}
            exp_annotations: {summary: market cannot read its database, runbook: service_down}
