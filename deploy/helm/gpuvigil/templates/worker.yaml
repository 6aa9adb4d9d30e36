{{- $it := list . "worker" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuvigil.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.worker.replicas }}
  selector:
    matchLabels:
      {{- include "gpuvigil.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "gpuvigil.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "gpuvigil.placement" . | nindent 6 }}
      {{- include "gpuvigil.pod" $it | nindent 6 }}
      containers:
        - {{- include "gpuvigil.container" $it | nindent 10 }}
          args: [process, --listen, "0.0.0.0:9641"]
          env:
            {{- include "gpuvigil.env" . | nindent 12 }}
          volumeMounts:
            {{- include "gpuvigil.mounts" . | nindent 12 }}
          securityContext:
            {{- include "gpuvigil.confined" . | nindent 12 }}
          resources: {{ toJson .Values.worker.resources }}
          {{- include "gpuvigil.liveness" 10 | nindent 10 }}
