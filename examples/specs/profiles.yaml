# yaml-language-server: $schema=../../specs/schemas/berth.schema.json
# Builds and tests code, so it reaches the code host and the package registries.
apiVersion: berth/v1
kind: Profile
metadata:
  name: builder
spec:
  idleTimeout: 1h
  limits: {memory: 4g, cpus: 2, pids: 4096}
  network:
    allow:
      - api.anthropic.com
      - github.com
      - "*.github.com"
      - packages.example.com
---
# Queries exports and a read replica on the host.
apiVersion: berth/v1
kind: Profile
metadata:
  name: analyst
spec:
  image: example/tools:latest
  limits: {memory: 8g}
  mounts:
    - {source: /srv/shared/exports, target: /mnt/exports, readOnly: true}
  network:
    allow: [api.anthropic.com]
    allowPrivate: ["127.0.0.1:5432"]
---
# Answers from the handbook, and reaches only the model.
apiVersion: berth/v1
kind: Profile
metadata:
  name: assistant
spec:
  idleTimeout: 5m
  limits: {memory: 768m, cpus: 500m}
  network:
    allow: [api.anthropic.com]
