# Settings for the whole host. `berth explain runtime` describes every field.
apiVersion: berth/v1
kind: Runtime
metadata:
  name: default
spec:
  maxRunning: 8
  defaults:
    idleTimeout: 10m
