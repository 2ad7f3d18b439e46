# Replicas behind nginx, with Valkey and PostgreSQL. It goes on top of compose.yaml:
#
#   docker compose -f compose.yaml -f deploy/compose.scaled.yaml up --detach --wait

x-service: &service
  restart: unless-stopped
  security_opt:
    - no-new-privileges:true
  logging:
    driver: local

x-password: &password >-
  ${POSTGRES_PASSWORD:?the database needs a password. Make one, then start again:
  printf '\nPOSTGRES_PASSWORD=%s\n' `openssl rand -hex 24` | tee -a .env}

services:
  proxy:
    <<: *service
    image: nginxinc/nginx-unprivileged:1.30-alpine
    entrypoint: [nginx, -p, /tmp, -c, /etc/nginx/nginx.conf, -e, stderr]
    ports:
      - "127.0.0.1:${STREAMWEIR_PORT:-8000}:8000"
      # For /admin and /console, uncomment this and `listen 8001` in nginx.conf.
      #- "127.0.0.1:8001:8001"
    volumes:
      - ./deploy/nginx.conf:/etc/nginx/nginx.conf:ro
    depends_on:
      gateway:
        condition: service_healthy
    # On this signal nginx lets open streams finish.
    stop_signal: SIGQUIT
    stop_grace_period: 45s
    # Each request has its own connection to a replica, so ports in TIME_WAIT must be reusable.
    sysctls:
      net.ipv4.tcp_tw_reuse: 1
    read_only: true
    # Large request bodies wait here, and so never reach a disk.
    tmpfs:
      - /tmp:size=1g
    cap_drop:
      - ALL

  gateway:
    deploy:
      replicas: 2
    ports: !reset []
    volumes: !reset []
    environment:
      STREAMWEIR_VALKEY_URL: valkey://valkey:6379
      STREAMWEIR_DATABASE_URL: postgresql://streamweir@postgres/streamweir
      # Outside the URL, where some characters would need escaping.
      PGPASSWORD: *password
    networks: [default, storage]
    depends_on:
      postgres:
        condition: service_healthy
      valkey:
        condition: service_healthy

  valkey:
    <<: *service
    image: valkey/valkey:9-alpine
    # No persistence: responses expire after a few minutes and must not remain on disk.
    command: [valkey-server, --save, "", --maxmemory, 1gb, --maxmemory-policy, noeviction]
    networks: [storage]
    healthcheck:
      test: [CMD, valkey-cli, ping]
      interval: 5s

  postgres:
    <<: *service
    image: postgres:18-alpine
    environment:
      POSTGRES_USER: streamweir
      POSTGRES_PASSWORD: *password
    volumes:
      - postgres:/var/lib/postgresql
    networks: [storage]
    healthcheck:
      # Over TCP: the temporary server that makes a new database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, streamweir]
      interval: 5s
      start_period: 60s

networks:
  storage:
    internal: true

volumes:
  postgres:
