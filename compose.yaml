# One gateway on 127.0.0.1, set up by the variables in .env. See docs/reference/deployment.md.
name: streamweir

services:
  gateway:
    build: .
    ports:
      - "127.0.0.1:${STREAMWEIR_PORT:-8000}:8000"
    env_file:
      - path: .env
        required: false
    environment:
      STREAMWEIR_API_KEY: >-
        ${STREAMWEIR_API_KEY?callers need a key. Make one, then start again:
        printf '\nSTREAMWEIR_API_KEY=%s\n' `openssl rand -hex 24` | tee -a .env}
      # In .env these three describe the host, so the container gets its own.
      STREAMWEIR_CONFIG: /etc/streamweir.toml
      STREAMWEIR_HOST: 0.0.0.0
      STREAMWEIR_PORT: "8000"
      OLLAMA_BASE_URL: ${OLLAMA_BASE_URL:-http://host.docker.internal:11434}
    extra_hosts:
      - host.docker.internal:host-gateway
    configs:
      - source: settings
        target: /etc/streamweir.toml
    volumes:
      - data:/var/lib/streamweir
    # Longer than `timeouts.drain`, which is 30 seconds, and the last writes after it.
    stop_grace_period: 45s
    restart: unless-stopped
    # Reaps what an MCP server's processes leave behind.
    init: true
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    # Docker's default driver lets a log grow until the disk is full.
    logging:
      driver: local

configs:
  settings:
    file: ${STREAMWEIR_CONFIG:-deploy/defaults.toml}

volumes:
  data:
