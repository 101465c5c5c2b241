# A stack to try things on, not for production. docs/containers.md has the tour.
#
#   docker compose up
#
# The containers share one network namespace, as the programs of one host do: they meet on 127.0.0.1, and the
# reconciler sees the tasks' ports.
name: consul-reconciler

x-on-the-host: &on-the-host
  network_mode: service:host

x-built-here: &built-here
  <<: *on-the-host
  build: .

x-tokens: &tokens
  <<: *built-here
  user: root
  entrypoint: [python, /setup/tokens.py, /setup/policies, /tokens]
  volumes:
    - ./deploy/compose/tokens.py:/setup/tokens.py:ro
    - ./deploy/compose/consul-agents-policy.hcl:/setup/policies/consul-agents.hcl:ro
    - ./deploy/prometheus/consul-policy.hcl:/setup/policies/consul-prometheus.hcl:ro
    - ./deploy/policies/consul-node.hcl:/setup/policies/consul-node.hcl:ro
    - ./deploy/policies/nomad-read.hcl:/setup/policies/nomad-read.hcl:ro
    - management-tokens:/tokens/management
    - nomad-tokens:/tokens/nomad
    - reconciler-tokens:/tokens/reconciler
    - prometheus-tokens:/tokens/prometheus

services:
  # Holds the namespace, so that any other container can be killed and started again.
  host:
    image: busybox:1.37
    init: true
    command: [sleep, infinity]
    ports:
      - 127.0.0.1:8500:8500 # Consul
      - 127.0.0.1:4646:4646 # Nomad
      - 127.0.0.1:9746:9746 # The status page
      - 127.0.0.1:9090:9090 # Prometheus
      - 127.0.0.1:3000:3000 # Grafana

  consul:
    <<: *on-the-host
    image: hashicorp/consul:1.21
    command: [agent, -config-file=/etc/consul/agent.hcl]
    volumes:
      - ./deploy/compose/consul.hcl:/etc/consul/agent.hcl:ro
      - consul-data:/consul/data

  consul-tokens:
    <<: *tokens
    command: [consul]
    depends_on: [consul]

  nomad-server:
    <<: *on-the-host
    image: &nomad hashicorp/nomad:1.11.3
    command: [agent, -config=/etc/nomad/server.hcl, -config=/etc/nomad/tokens/consul.json]
    volumes:
      - ./deploy/compose/nomad-server.hcl:/etc/nomad/server.hcl:ro
      - nomad-tokens:/etc/nomad/tokens:ro
      - nomad-server-data:/nomad/data
    depends_on:
      consul-tokens: &done { condition: service_completed_successfully }

  nomad-tokens:
    <<: *tokens
    command: [nomad]
    depends_on: [nomad-server]

  nomad-client:
    <<: *on-the-host
    image: *nomad
    command: [agent, -config=/etc/nomad/client.hcl, -config=/etc/nomad/tokens/consul.json]
    # A client mounts file systems and makes cgroups.
    privileged: true
    cgroup: host
    init: true
    volumes:
      - ./deploy/compose/nomad-client.hcl:/etc/nomad/client.hcl:ro
      - nomad-tokens:/etc/nomad/tokens:ro
      - nomad-client-data:/nomad/data
    depends_on:
      nomad-tokens: *done

  example-job:
    <<: *on-the-host
    image: *nomad
    entrypoint: [sh, -c, 'NOMAD_TOKEN=$$(cat /tokens/nomad.token) exec nomad "$$@"', nomad]
    command: [job, run, -detach, /jobs/web.nomad.hcl]
    environment:
      NOMAD_ADDR: http://127.0.0.1:4646
    volumes:
      - ./deploy/compose/web.nomad.hcl:/jobs/web.nomad.hcl:ro
      - management-tokens:/tokens:ro
    depends_on:
      nomad-tokens: *done

  reconciler:
    <<: *built-here
    # To see whether the tasks' processes run.
    pid: host
    environment:
      CONSUL_HTTP_ADDR: http://127.0.0.1:8500
      CONSUL_HTTP_TOKEN_FILE: /run/tokens/consul.token
      NOMAD_ADDR: http://127.0.0.1:4646
      NOMAD_TOKEN_FILE: /run/tokens/nomad.token
      CONSUL_RECONCILER_GRACE: 10s
      CONSUL_RECONCILER_STATUS_PAGE: "true"
    read_only: true
    cap_drop: [ALL]
    volumes:
      - reconciler-tokens:/run/tokens:ro
      - reconciler-state:/var/lib/consul-reconciler
    depends_on:
      nomad-tokens: *done

  prometheus:
    <<: *on-the-host
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes:
      - ./deploy/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus-tokens:/etc/prometheus/tokens:ro
      - prometheus-data:/prometheus
    depends_on:
      consul-tokens: *done

  grafana:
    <<: *on-the-host
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/consul-reconciler.json
    volumes:
      - ./deploy/compose/grafana-datasources.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/consul-reconciler.json:ro
    depends_on: [prometheus]

volumes:
  consul-data:
  nomad-server-data:
  nomad-client-data:
  reconciler-state:
  prometheus-data:
  management-tokens:
  nomad-tokens:
  reconciler-tokens:
  prometheus-tokens:
