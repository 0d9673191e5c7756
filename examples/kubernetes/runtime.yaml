apiVersion: berth/v1
kind: Runtime
metadata: {name: default}
spec:
  engine: kubernetes
  maxRunning: 100
  cluster:
    podPidsLimit: 1024
    registry: registry.example/team
