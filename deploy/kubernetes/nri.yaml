# With its NRI plugin the GPU Operator has no runtime class, and an annotation asks for the GPUs.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuvigil-collect
spec:
  template:
    metadata:
      annotations:
        nvidia.cdi.k8s.io/container.collect: management.nvidia.com/gpu=all
    spec:
      runtimeClassName: null
      containers:
        - name: collect
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, $patch: delete}
