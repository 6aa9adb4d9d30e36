apiVersion: v1
kind: Secret
metadata:
  {{- include "gpuvigil.metadata" (list . "config") | nindent 2 }}
data:
  config.toml: {{ b64enc .Values.config | quote }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpuvigil.metadata" (list . "env") | nindent 2 }}
data:
  {{- range $name, $value := .Values.secrets.env }}
  {{ quote $name }}: {{ b64enc $value | quote }}
  {{- end }}
{{- if and .Values.serve.enabled (not .Values.serve.tokenSecret) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpuvigil.metadata" (list . "token") | nindent 2 }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace (include "gpuvigil.tokenSecret" .) | dig "data" "token" (randAlphaNum 32 | b64enc) | quote }}
{{- end }}
