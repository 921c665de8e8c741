# Secure aggregation: a server, a helper and five clients, of which one attacks. See docs/containers.md.
x-common: &common
  image: ${IMAGE:-localhost/fedthorn}
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  entrypoint: [sh, /demo/role.sh]

x-party: &party
  <<: *common
  healthcheck:
    test: [CMD, sh, /demo/role.sh, healthy]
    interval: 5s
    start_period: 120s

services:
  provision:
    <<: *common
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [after, /kit/helper.pub, provision, secure, strategy.name, --helper-key, /kit/helper.pub]
    environment: [STRATEGY, ATTACK, DATA, ROUNDS, SET]
    volumes:
      - ${DATA_DIR:-data}:/data
      - handed-in:/kit:ro
      - server:/kits/server
      - helper:/kits/helper
      - client-0:/kits/client-0
      - client-1:/kits/client-1
      - client-2:/kits/client-2
      - client-3:/kits/client-3
      - client-4:/kits/client-4

  server:
    <<: *party
    command: [party, server, --out, run, --resume]
    volumes: ["server:/kit:ro", "${DATA_DIR:-data}:/data:ro", "run:/work"]

  # Its private key never leaves its own volume.
  helper:
    <<: *party
    command: [helper]
    volumes: ["helper:/kit:ro", "helper-state:/state", "handed-in:/work"]

  client-0:
    <<: *party
    command: [party, client, --state, /state]
    volumes: ["client-0:/kit:ro", "state-0:/state", "${DATA_DIR:-data}:/data:ro"]

  client-1:
    <<: *party
    command: [party, client, --state, /state]
    volumes: ["client-1:/kit:ro", "state-1:/state", "${DATA_DIR:-data}:/data:ro"]

  client-2:
    <<: *party
    command: [party, client, --state, /state]
    volumes: ["client-2:/kit:ro", "state-2:/state", "${DATA_DIR:-data}:/data:ro"]

  client-3:
    <<: *party
    command: [party, client, --state, /state]
    volumes: ["client-3:/kit:ro", "state-3:/state", "${DATA_DIR:-data}:/data:ro"]

  client-4:
    <<: *party
    command: [party, client, --state, /state]
    volumes: ["client-4:/kit:ro", "state-4:/state", "${DATA_DIR:-data}:/data:ro"]

  # The one container that is root: only so can it give the files to the host's user.
  collect:
    image: ${IMAGE:-localhost/fedthorn}
    entrypoint: [sh, /demo/role.sh]
    command: [collect]
    user: "0"
    volumes: ["run:/work:ro", "${RUNS:-../runs}:/host:z"]

volumes:
  data:
  run:
  server:
  helper:
  helper-state:
  handed-in:
  client-0:
  client-1:
  client-2:
  client-3:
  client-4:
  state-0:
  state-1:
  state-2:
  state-3:
  state-4:
