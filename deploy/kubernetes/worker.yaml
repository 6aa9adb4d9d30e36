apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuvigil-process
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: gpuvigil
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: process
          image: gpuvigil
          args: [process, --listen, "0.0.0.0:9641"]
          ports:
            - {name: metrics, containerPort: 9641}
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
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          livenessProbe:
            exec:
              command: [sh, -c, 'find "$GPUVIGIL_HEALTH_FILE" -mmin -2 | grep -q .']
            initialDelaySeconds: 60
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
