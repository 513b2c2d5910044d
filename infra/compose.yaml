# The whole stack on one machine; docs/cluster.md has the steps. No secret has a default.
name: hfr

x-image: &image
  image: hfr:0.9.0
  pull_policy: never  # built locally; anyone could publish this name on a registry
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  shm_size: 2gb

x-s3: &s3
  AWS_ACCESS_KEY_ID: hfr
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?}

x-state: &state
  <<: *s3
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  HFR_STORE_URL: s3://hfr/store
  HFR_GALLERY_URL: postgresql://gallery@postgres/gallery
  PGPASSWORD: ${GALLERY_DB_PASSWORD:?}
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}

x-after-storage: &after-storage
  postgres: {condition: service_healthy}
  bucket: {condition: service_completed_successfully}

x-healthcheck-timing: &healthcheck-timing {interval: 5s, retries: 60}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
      GALLERY_DB_PASSWORD: ${GALLERY_DB_PASSWORD:?}
      MLFLOW_DB_PASSWORD: ${MLFLOW_DB_PASSWORD:?}
      PREFECT_DB_PASSWORD: ${PREFECT_DB_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck: {<<: *healthcheck-timing, test: [CMD, pg_isready, --host, 127.0.0.1]}

  # SeaweedFS's master, volume and filer servers have no authentication, so they listen on the container's loopback.
  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: >-
      server -s3 -ip=127.0.0.1 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0 -master.telemetry=false -volume.max=0
      -master.volumeSizeLimitMB=256 -master.maxParallelVacuumPerServer=6
    environment:
      <<: *s3
      # Deleted bytes stay in a volume until it is compacted, so compact each volume that has any. The master waits
      # 10 s after each group of parallel volumes; with 6, one of a bucket's 7 writable volumes still accepts writes.
      WEED_MASTER_MAINTENANCE_SCRIPTS: s3.clean.uploads -timeAgo=1h; volume.vacuum -garbageThreshold=1e-12
      WEED_MASTER_MAINTENANCE_SLEEP_MINUTES: "1"
    volumes: ["s3:/data"]

  bucket:
    <<: *image
    restart: on-failure
    environment: *s3
    depends_on: [s3]
    command:
      - python
      - -c
      - >-
        from pyarrow.fs import S3FileSystem;
        S3FileSystem(endpoint_override="http://s3:8333", allow_bucket_creation=True).create_dir("hfr")

  mlflow:
    <<: *image
    command: >-
      mlflow server --app-name basic-auth --host 0.0.0.0 --workers 2
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri postgresql+psycopg://mlflow@postgres/mlflow --artifacts-destination artifacts
    environment:
      PGPASSWORD: ${MLFLOW_DB_PASSWORD:?}
      MLFLOW_AUTH_CONFIG_PATH: /opt/hfr/mlflow-auth.ini
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SESSION_KEY:?}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    volumes: ["mlflow:/home/hfr/state"]
    ports: ["127.0.0.1:5000:5000"]
    depends_on: *after-storage
    healthcheck: {<<: *healthcheck-timing, test: [CMD, curl, -fs, "http://127.0.0.1:5000/health"]}

  prefect:
    <<: *image
    command: prefect server start --host 0.0.0.0
    environment:
      PGPASSWORD: ${PREFECT_DB_PASSWORD:?}
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://prefect@postgres/prefect
      PREFECT_SERVER_API_AUTH_STRING: hfr:${PREFECT_PASSWORD:?}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/hfr/state/page
    ports: ["127.0.0.1:4200:4200"]
    depends_on: *after-storage
    healthcheck: {<<: *healthcheck-timing, test: [CMD, curl, -fs, "http://127.0.0.1:4200/api/health"]}

  ray-head:
    <<: *image
    command: ray start --block --head --num-cpus 0 --dashboard-host 0.0.0.0
    environment: {RAY_AUTH_TOKEN: "${RAY_AUTH_TOKEN:?}"}
    ports: ["127.0.0.1:8265:8265"]
    healthcheck: {<<: *healthcheck-timing, test: [CMD, ray, health-check, --address, "ray-head:6379"]}

  ray-worker:
    <<: *image
    command: ray start --block --address ray-head:6379
    environment: *state
    depends_on:
      ray-head: {condition: service_healthy}

  # A Ray node without CPUs, as hfr's commands must run on a node: docker compose exec schedule hfr status
  # The container restarts when the node or the schedule exits. The node exits if it loses the head.
  schedule:
    <<: *image
    command:
      - bash
      - -c
      - >-
        ray start --block --address ray-head:6379 --num-cpus 0 &
        hfr schedule /faces/manifest.csv --preset "$$PRESET" --cron "$$CRON" &
        wait -n
    environment:
      <<: *state
      PRESET: ${PRESET:-person}
      CRON: ${CRON:-0 3 * * *}
      HFR_RAY_ADDRESS: ray-head:6379
      HFR_MLFLOW_URL: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?}
      HFR_PREFECT_URL: http://prefect:4200
      PREFECT_API_AUTH_STRING: hfr:${PREFECT_PASSWORD:?}
    volumes: ["${FACES:?the directory that holds manifest.csv}:/faces:ro"]
    depends_on:
      mlflow: {condition: service_healthy}
      prefect: {condition: service_healthy}
      ray-worker: {condition: service_started}

  # On a separate Ray instance, so that training never competes with searches.
  serve:
    <<: *image
    command: serve run /opt/hfr/serve.yaml
    environment: *state
    ports: ["127.0.0.1:8000:8000"]
    depends_on: *after-storage
    healthcheck: {<<: *healthcheck-timing, test: [CMD, curl, -fs, "http://127.0.0.1:8000/healthz"]}

volumes: {postgres: {}, s3: {}, mlflow: {}}
