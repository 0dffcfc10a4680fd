# One service:             docker compose up
# A cluster, on SeaweedFS: docker compose --env-file cluster.env up --scale worker=4
# A cluster, on a bucket:  docker compose --env-file bucket.env up --scale worker=4
# In each case:            docker compose exec api typicality token show
name: typicality

x-typicality: &typicality
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      EXTRAS: ${TYPICALITY_EXTRAS:-}
  init: true
  restart: unless-stopped  # also restarts a service that starts before the store is available
  stop_grace_period: 30s
  # /data is the user's home. The scheduler writes the cluster's TLS credentials there for the other services.
  volumes: ["data:/data"]
  environment:
    TYPICALITY_STORE: ${TYPICALITY_COMPOSE_STORE:-/data/store}
    TYPICALITY_SCHEDULER: ${TYPICALITY_COMPOSE_SCHEDULER:-}
    TYPICALITY_WORKER_MEMORY: ${TYPICALITY_WORKER_MEMORY:-}
    TYPICALITY_ENCODERS: ${TYPICALITY_ENCODERS:-}
    TYPICALITY_ROOTS: ${TYPICALITY_ROOTS:-}
    TYPICALITY_MAX_UPLOAD_BYTES: ${TYPICALITY_MAX_UPLOAD_BYTES:-}
    TYPICALITY_MAX_UNPACKED_BYTES: ${TYPICALITY_MAX_UNPACKED_BYTES:-}
    TYPICALITY_MAX_ROWS: ${TYPICALITY_MAX_ROWS:-}
    TYPICALITY_MAX_COLUMNS: ${TYPICALITY_MAX_COLUMNS:-}
    TYPICALITY_MAX_FILES: ${TYPICALITY_MAX_FILES:-}
    TYPICALITY_MAX_QUEUE: ${TYPICALITY_MAX_QUEUE:-}
  # A file selects the AWS_* variables, so that the shell's values cannot override those for SeaweedFS.
  env_file: s3/${TYPICALITY_COMPOSE_S3:-external}.env

services:
  api:
    <<: *typicality
    command: [typicality, serve, --host, 0.0.0.0, --port, "8000"]
    ports: ["${TYPICALITY_PUBLISH:-127.0.0.1:8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz', timeout=5)"]
      interval: 10s
      start_period: 60s

  scheduler:
    <<: *typicality
    profiles: [cluster]
    command: [typicality, scheduler, --host, 0.0.0.0, --port, "8786"]

  worker:
    <<: *typicality
    profiles: [cluster]
    command: [typicality, worker]
    scale: 2

  s3:
    profiles: [seaweedfs]
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only S3, which checks the key, listens on the network. It creates the bucket on the first write.
    command:
      [server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.volumeSizeLimitMB=1024, -volume.max=0,
       -s3, -s3.ip.bind=0.0.0.0, -s3.port=8333, -s3.port.iceberg=0]
    env_file: s3/seaweedfs.env
    volumes: ["s3:/data"]

volumes:
  data:
  s3:
