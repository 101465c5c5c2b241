# Sends what deploy/prometheus/alerts.yml raises to a chat and to a webhook. Delete the one that you do not need.
route:
  receiver: alerts
  group_by: [alertname, datacenter]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 4h
  routes:
    # A dry run finds the same entries until someone removes them.
    - matchers: ['alertname = "ConsulReconcilerWouldRemove"']
      receiver: notices
      repeat_interval: 24h
    # A notice lasts 10 minutes, so it is repeated only if removals go on.
    - matchers: ['severity = "info"']
      receiver: notices
      repeat_interval: 15m

receivers:
  - name: alerts
    slack_configs:
      # The file holds the address of an incoming webhook that takes Slack's format.
      - api_url_file: /etc/alertmanager/chat.url
        send_resolved: true
        title: &title '{{ .CommonLabels.alertname }}: {{ if eq .Status "firing" }}{{ .CommonLabels.severity }}{{ else }}resolved{{ end }}'
        text: &text |-
          {{ range $n, $alert := or .Alerts.Firing .Alerts }}{{ if lt $n 20 }}{{ $alert.Annotations.summary }}
          {{ else if eq $n 20 }}And more.
          {{ end }}{{ end }}See {{ .CommonAnnotations.runbook }}
    webhook_configs:
      - url: http://127.0.0.1:5001/
        send_resolved: true

  # The end of a notice is no news.
  - name: notices
    slack_configs:
      - api_url_file: /etc/alertmanager/chat.url
        send_resolved: false
        title: *title
        text: *text
        color: "#1f5fbf"
    webhook_configs:
      - url: http://127.0.0.1:5001/
        send_resolved: false
