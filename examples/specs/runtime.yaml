# yaml-language-server: $schema=../../specs/schemas/berth.schema.json
# One host for engineering, data and support. The folders under /srv/shared must exist on it.
apiVersion: berth/v1
kind: Runtime
metadata:
  name: default
spec:
  maxRunning: 12
  maxConcurrentRuns: 8
  minFreeDisk: 5g
  sharedFolders: [/srv/shared]
  defaults:
    idleTimeout: 15m
    limits: {memory: 1g, cpus: 1}
    mounts:
      - {source: /srv/shared/handbook, target: /mnt/handbook, readOnly: true}
    env:
      TZ: UTC
