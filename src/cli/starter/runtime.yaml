# Settings for the whole host. `berth explain runtime` describes every field.
apiVersion: berth/v1
kind: Runtime
metadata:
  name: default
spec:
  maxRunning: 8
  defaults:
    idleTimeout: 10m
    # A snapshot after each turn lets `berth undo` take it back.
    snapshots: {auto: true, keep: 7d}
