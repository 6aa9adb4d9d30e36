# The GPU Operator changes the label nvidia.com/gpu.deploy.client when it needs the driver closed, and waits only for
# pods that have it in their nodeSelector. This DaemonSet is for the nodes that have the label.
# kustomization.yaml copies the other's spec into it, patches and all. It then makes these labels its nodeSelector,
# and turns its affinity around.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuvigil-collect-client
  labels:
    nvidia.com/gpu.present: "true"
    nvidia.com/gpu.deploy.client: "true"
  annotations:
    label-operator: Exists
spec:
  selector: {}
  template: {}
