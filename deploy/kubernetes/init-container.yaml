# A training pod that starts only on a fit node. Copy `initContainers` into your own.
apiVersion: v1
kind: Pod
metadata:
  name: training
spec:
  runtimeClassName: nvidia
  restartPolicy: Never
  initContainers:
    - name: gpuvigil-check
      image: gpuvigil
      args: [check]
      env:
        - name: GPUVIGIL_NODE
          valueFrom:
            fieldRef: {fieldPath: spec.nodeName}
        - {name: GPUVIGIL_EXPECT, value: '[{"gpus": 8}]'}
        # All GPUs, for management only, without taking one from the scheduler.
        - {name: NVIDIA_VISIBLE_DEVICES, value: all}
        - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
      # So that `kubectl describe pod` shows the reasons.
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
  containers:
    - name: training
      image: your-image
      resources:
        limits: {nvidia.com/gpu: 8}
