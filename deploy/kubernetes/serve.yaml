apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuvigil-serve
spec:
  # Only one process can have the history open.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: gpuvigil
      app.kubernetes.io/component: serve
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {fsGroup: 10001}
      containers:
        - name: serve
          image: gpuvigil
          # Its log has the address with the token. For one that lasts, put GPUVIGIL_TOKEN in the Secret instead.
          args: [serve, --host, 0.0.0.0, --new-token]
          ports:
            - {name: http, containerPort: 9643}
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
            requests: {cpu: 200m, memory: 1Gi}
            limits: {memory: 4Gi}
          # A migration of a large history takes a while.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 5, failureThreshold: 360}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 10}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: history, mountPath: /var/lib/gpuvigil}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: history
          persistentVolumeClaim: {claimName: gpuvigil-history}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpuvigil-history
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gpuvigil-serve
spec:
  selector:
    app.kubernetes.io/name: gpuvigil
    app.kubernetes.io/component: serve
  ports:
    - {name: http, port: 9643, targetPort: http}
