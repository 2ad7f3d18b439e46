#!/bin/sh
# Replaces the replicas of the scaled form with new ones, without a gap in service.
# Run it from the directory of compose.yaml, with COMPOSE_FILE set as in .env.example.
set -eu

if ! docker compose config --services | grep -qx proxy; then
  echo "This is for the scaled form. Set COMPOSE_FILE in .env, as .env.example shows." >&2
  exit 1
fi

old=$(docker compose ps --quiet gateway)
if [ -z "$old" ]; then
  echo "No replica is running. Start them with: docker compose up --detach --wait" >&2
  exit 1
fi

# If the new ones do not become healthy, this fails and the old ones go on serving.
docker compose up --build --detach --wait --no-deps --no-recreate \
  --scale "gateway=$(($(echo "$old" | wc -l) * 2))" gateway

# One at a time, and with a pause for nginx to drop each address: it tries only three per request.
for container in $old; do
  docker stop "$container"
  docker rm "$container"
  sleep 2
done
