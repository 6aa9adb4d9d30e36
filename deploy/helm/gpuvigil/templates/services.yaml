{{- range $component, $port := include "gpuvigil.components" . | fromYaml }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuvigil.metadata" (list $ $component) | nindent 2 }}
spec:
  {{- if ne $component "serve" }}
  clusterIP: None
  {{- end }}
  selector:
    {{- include "gpuvigil.selector" (list $ $component) | nindent 4 }}
  ports:
    - {name: {{ ternary "http" "metrics" (eq $component "serve") }}, port: {{ $port }}, targetPort: metrics}
{{- end }}
