# Finds the daemons through Consul, as the service `consul-reconciler`. Copy the job into your own configuration.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard rely on this job name and on the two labels below.
  - job_name: consul-reconciler
    consul_sd_configs:
      - server: 127.0.0.1:8500
        services: [consul-reconciler]
        # A token with consul-policy.hcl. Leave this out if Consul has no ACLs.
        authorization:
          credentials_file: /etc/prometheus/tokens/consul.token
    relabel_configs:
      - source_labels: [__meta_consul_node]
        target_label: node
      - source_labels: [__meta_consul_dc]
        target_label: datacenter
