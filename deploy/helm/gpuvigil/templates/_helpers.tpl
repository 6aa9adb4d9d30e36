{{- define "gpuvigil.name" -}}
{{- ternary .Release.Name (printf "%s-gpuvigil" .Release.Name) (contains "gpuvigil" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "gpuvigil.tokenSecret" -}}
{{- .Values.serve.tokenSecret | default (printf "%s-token" (include "gpuvigil.name" .)) -}}
{{- end }}

{{/* The components that run, each with the port of its metrics. */}}
{{- define "gpuvigil.components" -}}
worker: 9641
{{- if ne .Values.collector.mode "none" }}
collector: 9640
{{- end }}
{{- if .Values.notify.enabled }}
notify: 9642
{{- end }}
{{- if .Values.serve.enabled }}
serve: 9643
{{- end }}
{{- end }}

{{/* The helpers below take a list: the root context, and a component. */}}
{{- define "gpuvigil.selector" -}}
app.kubernetes.io/name: gpuvigil
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gpuvigil.metadata" -}}
name: {{ include "gpuvigil.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "gpuvigil.selector" . | nindent 2 }}
{{- end }}

{{/* Pods restart when what they read only at their start has changed. */}}
{{- define "gpuvigil.podMetadata" -}}
labels:
  {{- include "gpuvigil.selector" . | nindent 2 }}
annotations:
  checksum/settings: {{ list (first .).Values.config (first .).Values.secrets.env | toJson | sha256sum }}
{{- end }}

{{- define "gpuvigil.pod" -}}
{{- $ := first . -}}
serviceAccountName: {{ include "gpuvigil.name" $ }}-{{ last . }}
enableServiceLinks: false
imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: config, secret: {secretName: {{ include "gpuvigil.name" $ }}-config}}
  {{- with $.Values.secrets.files }}
  - {name: secrets, secret: {secretName: {{ quote . }}}}
  {{- end }}
{{- end }}

{{- define "gpuvigil.container" -}}
{{- $ := first . -}}
name: {{ last . }}
image: {{ printf "%s:%v" (required "Set image.repository to where you pushed the image." $.Values.image.repository) ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
ports:
  - {name: metrics, containerPort: {{ get (include "gpuvigil.components" $ | fromYaml) (last .) }}}
envFrom:
  - secretRef: {name: {{ include "gpuvigil.name" $ }}-env}
  {{- with $.Values.secrets.envFrom }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
{{- end }}

{{/* The helpers below take the root context. */}}
{{- define "gpuvigil.env" -}}
- {name: GPUVIGIL_BROKERS, value: {{ required "Set brokers to your Kafka's address." .Values.brokers | quote }}}
- {name: GPUVIGIL_CLUSTER, value: {{ quote .Values.cluster }}}
- {name: GPUVIGIL_CONFIG, value: /etc/gpuvigil/config/config.toml}
- {name: GPUVIGIL_HEALTH_FILE, value: /tmp/healthy}
{{- end }}

{{- define "gpuvigil.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: config, mountPath: /etc/gpuvigil/config, readOnly: true}
{{- if .Values.secrets.files }}
- {name: secrets, mountPath: /etc/gpuvigil/secrets, readOnly: true}
{{- end }}
{{- end }}

{{- define "gpuvigil.placement" -}}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
{{- end }}

{{- define "gpuvigil.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* This takes how many checks in a row may fail. */}}
{{- define "gpuvigil.liveness" -}}
livenessProbe:
  exec:
    command: [sh, -c, 'find "$GPUVIGIL_HEALTH_FILE" -mmin -2 | grep -q .']
  initialDelaySeconds: 60
  periodSeconds: 30
  timeoutSeconds: 10
  failureThreshold: {{ . }}
{{- end }}
