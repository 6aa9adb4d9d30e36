{{- if eq .Values.collector.mode "dcgm" }}
{{- $it := list . "collector" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuvigil.metadata" $it | nindent 2 }}
spec:
  # Two would send every sample twice.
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
      automountServiceAccountToken: true
      {{- include "gpuvigil.pod" $it | nindent 6 }}
      containers:
        - {{- include "gpuvigil.container" $it | nindent 10 }}
          args: [collect, --dcgm-pods, --listen, "0.0.0.0:9640"]
          env:
            {{- include "gpuvigil.env" . | nindent 12 }}
            - {name: GPUVIGIL_STATE_DIR, value: /tmp/state}
            {{- with .Values.collector.dcgm }}
            - {name: GPUVIGIL_INTERVAL_S, value: {{ quote .intervalSeconds }}}
            - name: GPUVIGIL_DCGM_PODS
              value: {{ dict "selector" .selector "namespace" (.namespace | default nil) "port" .port "node_labels" .nodeLabels | toJson | quote }}
            {{- end }}
          volumeMounts:
            {{- include "gpuvigil.mounts" . | nindent 12 }}
          securityContext:
            {{- include "gpuvigil.confined" . | nindent 12 }}
          resources: {{ toJson .Values.collector.dcgm.resources }}
          {{- include "gpuvigil.liveness" 10 | nindent 10 }}
{{- end }}
