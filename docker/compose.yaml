# TANDEM_API_KEY=... TANDEM_ENGINE_API_KEY=... docker compose -f docker/compose.yaml up --scale engine=2
name: tandem

x-service: &service
  restart: unless-stopped
  init: true
  # Longer than --drain-seconds.
  stop_grace_period: 35s
  cap_drop: [ALL]
  volumes: [cache:/cache]
  command: ["${TANDEM_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]

services:
  engine:
    <<: *service
    image: tandem-engine-cpu
    build: { context: .., dockerfile: docker/Dockerfile, target: engine-cpu }
    # The ranks of --tensor-parallel meet there through NCCL, for which Docker's 64 MB are too few.
    shm_size: 1gb
    environment:
      TANDEM_API_KEY: ${TANDEM_ENGINE_API_KEY:?set it to the key that the preprocessor presents to engines}
      HF_TOKEN:

  preprocess:
    <<: *service
    image: tandem-preprocess
    build: { context: .., dockerfile: docker/Dockerfile, target: preprocess }
    environment:
      # The name resolves to every replica.
      TANDEM_ENGINE: engine:50051
      TANDEM_ENGINE_API_KEY: ${TANDEM_ENGINE_API_KEY:?set it to the key that the preprocessor presents to engines}
      TANDEM_API_KEY: ${TANDEM_API_KEY:?set it to the keys that callers present}
      HF_TOKEN:
    ports: ["127.0.0.1:50051:50051"]

volumes:
  cache:
