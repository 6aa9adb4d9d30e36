apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuvigil-notify
spec:
  replicas: 1
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: gpuvigil
      app.kubernetes.io/component: notify
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: gpuvigil-notify
      enableServiceLinks: false
      containers:
        - name: notify
          image: gpuvigil
          args: [notify, --config, /etc/gpuvigil/config.toml, --listen, "0.0.0.0:9642"]
          ports:
            - {name: metrics, containerPort: 9642}
          envFrom:
            - configMapRef: {name: gpuvigil}
            - secretRef: {name: gpuvigil, optional: true}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 512Mi}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 60
            periodSeconds: 30
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/gpuvigil, readOnly: true}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: config
          secret: {secretName: gpuvigil-notify}
