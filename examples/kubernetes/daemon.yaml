# The daemon: one replica, with a volume of its own for the database.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: berth, namespace: berth}
spec:
  replicas: 1
  serviceName: berth
  selector:
    matchLabels: {app.kubernetes.io/name: berth}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth}
    spec:
      serviceAccountName: berth
      # A Service called berth would set BERTH_PORT and the like.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: berth
          image: &image registry.example/team/berth:0.1.0
          command: [berth, serve, --listen, ":7443", --log-format, json]
          env:
            - {name: HOME, value: /var/lib/berth}
            # Each conversation's Pod copies its supervisor from this image.
            - {name: BERTH_IMAGE, value: *image}
          ports:
            - {name: https, containerPort: 7443}
          readinessProbe:
            tcpSocket: {port: https}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/berth}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata: {name: berth, namespace: berth}
spec:
  selector: {app.kubernetes.io/name: berth}
  ports:
    - {name: https, port: 7443}
