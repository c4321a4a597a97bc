# QMESH_ADMIN_PASSWORD='a long password' docker compose --file deploy/compose.yaml up --detach
name: qmesh

services:
  qmesh:
    image: qmesh
    build: {context: .., dockerfile: deploy/Dockerfile}
    restart: unless-stopped
    stop_grace_period: 1m
    environment:
      QMESH_ADMIN_PASSWORD_FILE: /run/secrets/admin-password
      QMESH_HTTP_HOSTS: qmesh
      # Where RocketMQ's clients are sent. For clients in other containers, set it to qmesh.
      QMESH_ADVERTISE: ${QMESH_ADVERTISE:-127.0.0.1}
    secrets: [admin-password]
    volumes: [data:/var/lib/qmesh]
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:9876:9876
      - 127.0.0.1:10911:10911
      - 127.0.0.1:15672:15672
    ulimits: {nofile: 65536}
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

secrets:
  admin-password: {environment: QMESH_ADMIN_PASSWORD}

volumes:
  data:
