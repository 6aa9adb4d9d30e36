# NVIDIA's runtime gives MIG's monitor devices only to a container with CAP_SYS_ADMIN.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuvigil-collect
spec:
  template:
    spec:
      containers:
        - name: collect
          env:
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
          securityContext:
            allowPrivilegeEscalation: true
            capabilities: {add: [SYS_ADMIN]}
