apiVersion: v1
kind: Namespace
metadata:
  name: gpuvigil
  labels:
    # No lower level allows hostPID or hostPath.
    pod-security.kubernetes.io/enforce: privileged
