# docker compose up gpu, or: docker compose up cpu. With its HTTP gateway: docker compose --profile gpu up
x-server: &server
  ports: ["127.0.0.1:8001-8002:8001-8002"]  # gRPC and metrics. HTTP callers use the gateway
  shm_size: 2gb
  read_only: true
  tmpfs: [/tmp]
  stop_grace_period: 45s
  restart: unless-stopped

x-gateway: &gateway
  ports: ["127.0.0.1:8080:8080"]
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]

# docker compose up gpu gpu-cameras, or: cpu cpu-cameras. See docs/cameras.md.
x-cameras: &cameras
  profiles: [cameras]
  pull_policy: never
  volumes: ["./camera-settings:/cameras:ro", seen:/seen]  # the whole folder, since editors replace a file
  ports: ["127.0.0.1:8003:8003"]  # its metrics
  read_only: true
  stop_grace_period: 15s
  restart: unless-stopped
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8003/metrics')"]

services:
  gpu:
    <<: *server
    profiles: [gpu]
    image: dalidet:gpu
    build: {context: ., target: gpu}
    volumes: [cache:/cache]  # only the first start compiles
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  cpu:
    <<: *server
    profiles: [cpu]
    image: dalidet:cpu
    build: {context: ., target: cpu}

  gpu-gateway:
    <<: *gateway
    profiles: [gpu]
    image: dalidet:gpu
    pull_policy: never
    depends_on: [gpu]
    command: [dalidet, gateway, --host=0.0.0.0, --url=gpu:8001]

  cpu-gateway:
    <<: *gateway
    profiles: [cpu]
    image: dalidet:cpu
    pull_policy: never
    depends_on: [cpu]
    command: [dalidet, gateway, --host=0.0.0.0, --url=cpu:8001]

  gpu-cameras:
    <<: *cameras
    image: dalidet:gpu
    command: [dalidet, cameras, /cameras/cameras.toml, --out=/seen, --metrics-host=0.0.0.0, --url=gpu:8001]

  cpu-cameras:
    <<: *cameras
    image: dalidet:cpu
    command: [dalidet, cameras, /cameras/cameras.toml, --out=/seen, --metrics-host=0.0.0.0, --url=cpu:8001]

volumes:
  cache:
  seen:
