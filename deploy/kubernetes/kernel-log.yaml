# A container's device rules deny /dev/kmsg whatever its capabilities. Only a privileged one has no such rules.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuvigil-collect
spec:
  template:
    spec:
      containers:
        - name: collect
          securityContext:
            privileged: true
            allowPrivilegeEscalation: true
            capabilities: null
