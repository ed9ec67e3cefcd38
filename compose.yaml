# docker compose up gpu, or: docker compose up cpu
x-server: &server
  ports: ["127.0.0.1:8000-8002:8000-8002"]
  shm_size: 2gb
  read_only: true
  tmpfs: [/tmp]
  stop_grace_period: 45s
  restart: unless-stopped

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

volumes:
  cache:
