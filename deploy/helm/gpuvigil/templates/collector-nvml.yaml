{{- if eq .Values.collector.mode "nvml" }}
{{- $it := list . "collector" }}
{{- $own := .Values.collector.nvml }}
{{- /*
The GPU Operator changes this label when it needs the driver closed, and waits only for pods that have it in their
nodeSelector. Older Operators and the DRA mode do not set it, so their nodes get a DaemonSet of their own.
*/}}
{{- $client := "nvidia.com/gpu.deploy.client" }}
{{- range $isClient := list false true }}
{{- with $ }}
{{- $metadata := include "gpuvigil.metadata" $it | fromYaml }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{ set $metadata "name" (print $metadata.name (ternary "-client" "" $isClient)) | toJson }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  selector:
    matchLabels:
      {{- include "gpuvigil.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "gpuvigil.podMetadata" $it | nindent 6 }}
        {{- if $own.nri }}
        nvidia.cdi.k8s.io/container.collector: management.nvidia.com/gpu=all
        {{- end }}
    spec:
      {{- if $isClient }}
      nodeSelector: {{ merge (dict $client "true") $own.nodeSelector | toJson }}
      {{- else }}
      nodeSelector: {{ toJson $own.nodeSelector }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: {{ $client }}, operator: DoesNotExist}]
      {{- end }}
      # A node that is tainted for being sick is the one to go on watching.
      tolerations:
        - operator: Exists
      {{- if and $own.runtimeClassName (not $own.nri) }}
      runtimeClassName: {{ $own.runtimeClassName }}
      {{- end }}
      hostPID: true
      {{- include "gpuvigil.pod" $it | nindent 6 }}
        - {name: run, hostPath: {path: /run/gpuvigil, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/gpuvigil, type: DirectoryOrCreate}}
        - {name: pod-names, hostPath: {path: /var/log/pods, type: Directory}}
        - {name: allocations, hostPath: {path: {{ printf "%s/device-plugins" $own.kubeletRoot | quote }}, type: Directory}}
      containers:
        - {{- include "gpuvigil.container" $it | nindent 10 }}
          args: [collect, --listen, "0.0.0.0:9640"{{ if $own.sayGoodbye }}, --say-goodbye{{ end }}]
          env:
            {{- include "gpuvigil.env" . | nindent 12 }}
            - {name: GPUVIGIL_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: GPUVIGIL_STEP_SOCKET, value: /run/gpuvigil/steps}
            - {name: GPUVIGIL_STATE_DIR, value: /var/lib/gpuvigil}
            {{- if not $own.nri }}
            # All GPUs, for management only, without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- if $own.mig }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
          volumeMounts:
            {{- include "gpuvigil.mounts" . | nindent 12 }}
            - {name: run, mountPath: /run/gpuvigil}
            - {name: state, mountPath: /var/lib/gpuvigil}
            - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
            - {name: allocations, mountPath: /var/lib/kubelet/device-plugins, readOnly: true}
          securityContext:
            runAsUser: 0
            {{- if $own.kernelLog }}
            privileged: true
            readOnlyRootFilesystem: true
            {{- else if $own.mig }}
            capabilities: {drop: [ALL], add: [SYS_ADMIN]}
            readOnlyRootFilesystem: true
            {{- else }}
            {{- include "gpuvigil.confined" . | nindent 12 }}
            {{- end }}
          resources: {{ toJson $own.resources }}
          {{- include "gpuvigil.liveness" 3 | nindent 10 }}
{{- end }}
{{- end }}
{{- end }}
