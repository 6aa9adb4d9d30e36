{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gpuvigil.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuvigil
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  endpoints:
    - port: metrics
    {{- if .Values.serve.enabled }}
    - port: http
      # A GPU's `node` is its own, and not that of the pod which serves the metric.
      honorLabels: true
      authorization:
        credentials: {name: {{ include "gpuvigil.tokenSecret" . }}, key: token}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpuvigil.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  {{- .Files.Get "rules.yml" | nindent 2 }}
{{- end }}
