{{- if .Values.serve.enabled }}
{{- $it := list . "serve" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuvigil.metadata" $it | nindent 2 }}
spec:
  # Only one process can have the history open.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "gpuvigil.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "gpuvigil.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "gpuvigil.placement" . | nindent 6 }}
      {{- include "gpuvigil.pod" $it | nindent 6 }}
        - name: history
          persistentVolumeClaim:
            claimName: {{ .Values.serve.storage.existingClaim | default (printf "%s-serve" (include "gpuvigil.name" .)) }}
      containers:
        - {{- include "gpuvigil.container" $it | nindent 10 }}
          args: [serve, --host, 0.0.0.0]
          env:
            {{- include "gpuvigil.env" . | nindent 12 }}
            - {name: GPUVIGIL_STATE_DIR, value: /var/lib/gpuvigil}
            - name: GPUVIGIL_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "gpuvigil.tokenSecret" . }}, key: token}
            - name: GPUVIGIL_WRITE_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "gpuvigil.tokenSecret" . }}, key: write-token, optional: true}
          volumeMounts:
            {{- include "gpuvigil.mounts" . | nindent 12 }}
            - {name: history, mountPath: /var/lib/gpuvigil}
          securityContext:
            {{- include "gpuvigil.confined" . | nindent 12 }}
          resources: {{ toJson .Values.serve.resources }}
          # A migration of a large history takes a while.
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 5, failureThreshold: 360}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 10}
{{- if not .Values.serve.storage.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "gpuvigil.metadata" $it | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: {{ quote .Values.serve.storage.size }}}
  {{- with .Values.serve.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
