# A toy trainer, its sidecar, MinIO, Prometheus and Grafana. The keys are for this toy alone.
#
#   docker compose up --build --detach        # the dashboard is at http://localhost:3000
#   docker compose stop minio                 # an outage: the lag rises until `docker compose start minio`
#   docker compose kill trainer ckptsync      # lose the machine,
#   docker compose rm --force trainer ckptsync resume && docker volume rm ckptsync_disk    # and its disk;
#   docker compose up --detach                # `docker compose logs trainer` shows it resume
name: ckptsync

x-ckptsync: &ckptsync
  build: ../..
  read_only: true
  volumes: [disk:/data]
  environment:
    CKPTSYNC_DEST: s3://runs/toy
    CKPTSYNC_METRICS: ":9753"
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_DEFAULT_REGION: us-east-1
    AWS_ACCESS_KEY_ID: toy-user
    AWS_SECRET_ACCESS_KEY: toy-password

# Compose stops services in the reverse order of depends_on: the trainer, then the sidecar, then the store.
services:
  minio:
    image: ${MINIO_IMAGE:-minio/minio:RELEASE.2025-09-07T16-13-09Z}
    entrypoint: [sh, -c, "mkdir -p /data/runs && exec minio server /data --address :9000"]
    environment: {MINIO_ROOT_USER: toy-user, MINIO_ROOT_PASSWORD: toy-password, MINIO_UPDATE: "off"}
    volumes: [store:/data]
    ports: ["127.0.0.1:9000:9000"]

  resume:
    <<: *ckptsync
    command: [resume, /data/run]
    depends_on: [minio]

  ckptsync:
    <<: *ckptsync
    command: [watch, /data/run]
    restart: on-failure
    stop_grace_period: 75s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9753/readyz')"]
      interval: 5s
      start_period: 2m
    depends_on:
      resume: {condition: service_completed_successfully}

  trainer:
    build: ../..
    entrypoint: [python, -m, ckptsync.toy, /data/run]
    command: [--steps, "100000", --save-every, "100", --step-seconds, "0.2"]
    volumes: [disk:/data]
    depends_on:
      ckptsync: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v2.55.1
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  disk:
  store:
