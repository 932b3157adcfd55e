# The watchdog is vLLM's parent: a container that shared its process namespace would die with it, before the verdict.
#   openssl rand -hex 24 >token && docker compose up --build
services:
  vllm:
    build:
      context: ../..
      args:
        BASE_IMAGE: ${VLLM_IMAGE:-vllm/vllm-openai:latest}
    command: [run, --, vllm, serve, "${MODEL:-Qwen/Qwen3-0.6B}"]
    environment:
      VLLM_WATCHDOG_LISTEN: 0.0.0.0:20411
      # A published port is not a local connection, so it takes a token.
      VLLM_WATCHDOG_TOKEN_FILE: /run/secrets/token
    secrets: [token]
    cap_add: [SYS_PTRACE]
    shm_size: 8gb
    ports: ["8000:8000", "127.0.0.1:20411:20411"]
    volumes:
      - evidence:/var/lib/vllm-watchdog
      - cache:/root/.cache
    restart: unless-stopped
    stop_grace_period: 1m
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
secrets:
  token: {file: ./token}
volumes:
  evidence:
  cache:
